"""Runs plans on the device. The library, the worker and the benchmarks all come through here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_attn.cache.layout import CacheLayout
from hpu_attn.cache.storage import KVCache
from hpu_attn.device import native
from hpu_attn.device.base import Device
from hpu_attn.errors import InputError
from hpu_attn.kernels.arithmetic import Arithmetic
from hpu_attn.kernels.fused import fused
from hpu_attn.kernels.portable_decode import decode, decode_masks
from hpu_attn.kernels.portable_prefill import prefill
from hpu_attn.kernels.prefill_masks import prefill_masks
from hpu_attn.kernels.scoring import Scoring
from hpu_attn.kernels.softmax import joined
from hpu_attn.planning.decode import DecodeShape
from hpu_attn.planning.step_time import Shape


class Part(NamedTuple):
    """One part of a step's plan, on the device."""

    shape: Shape
    index: Any  # a DecodeIndex or PrefillIndex of tensors
    masks: dict[str, Any]  # by the kind of layer, so that a step builds each kind's once

    @classmethod
    def on(cls, device: torch.device, shape: Shape, index: Any) -> "Part":
        """Upload an index of arrays."""
        return cls(shape, type(index)(*(torch.from_numpy(x).to(device) for x in index)), {})


@dataclass(frozen=True)
class Kernel:
    """One layer's attention."""

    name: str  # "portable" or "fused"
    layout: CacheLayout
    heads: int
    scoring: Scoring
    arithmetic: Arithmetic

    def masks(self, part: Part, dtype: torch.dtype) -> Any:
        """What this layer needs beside the index, for queries of `dtype`. The part keeps it."""
        if self.name == "fused":
            return None
        shape, layout, scoring, arithmetic = part.shape, self.layout, self.scoring, self.arithmetic
        options = [x is None for x in (scoring.slopes, scoring.softcap, scoring.sinks)]
        sizes = self.heads, layout.num_kv_heads, layout.head_size
        kind = f"{scoring.window} {options} {sizes} {dtype} {int(arithmetic.precision(dtype))}"
        if kind not in part.masks:
            part.masks[kind] = (
                decode_masks(shape, part.index, layout.block_size, dtype, scoring, arithmetic)
                if isinstance(shape, DecodeShape)
                else prefill_masks(
                    shape, part.index, layout, self.heads, dtype, scoring, arithmetic
                )
            )
        return part.masks[kind]

    def run(self, query: Tensor, cache: KVCache, parts: Sequence[Part]) -> Tensor:
        """[tokens, heads, head_size] in and out: the parts' tokens end to end, padding included."""
        if len(parts) == 1:
            return self._run(query, cache, parts[0])
        queries = query.split([part.shape.tokens for part in parts])
        return joined([self._run(queries[i], cache, part) for i, part in enumerate(parts)])

    def _run(self, query: Tensor, cache: KVCache, part: Part) -> Tensor:
        shape, index = part.shape, part.index
        if self.name == "fused":
            return fused(query, cache, shape, index, self.scoring)
        masks = self.masks(part, query.dtype)
        if isinstance(shape, DecodeShape):
            return decode(query, cache, shape, index, masks, self.scoring, self.arithmetic)
        return prefill(query, cache, shape, index, masks, self.scoring, self.arithmetic)


def choose_kernel(asked: str | None, device: Device) -> str:
    """The kernel asked for if it can run here; by default, the fastest for the device."""
    if asked not in (None, "portable", "fused"):
        raise InputError(f"kernel={asked!r} is not understood. Use portable or fused.")
    on_cpu = device.torch_device.type == "cpu"
    if asked == "portable" or (asked is None and not on_cpu):
        return "portable"
    if not on_cpu:
        raise InputError(f"kernel='fused' runs on the CPU, not on {device.torch_device}.")
    if native.library() is not None:
        return "fused"
    if asked:
        raise InputError(f"kernel='fused' cannot run: {native.MISSING}.")
    _warn_once_of_missing_build()
    return "portable"


@cache
def _warn_once_of_missing_build() -> None:
    logging.getLogger(__name__).warning("Using the slower portable kernel: %s.", native.MISSING)
