"""Runs plans on the device. The library, the worker and the benchmarks all come through here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_attn.attention import native
from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.fused import fused, fused_costs
from hpu_attn.attention.kernels.portable_decode import decode, decode_masks
from hpu_attn.attention.kernels.portable_prefill import prefill
from hpu_attn.attention.kernels.prefill_masks import (
    PrefillMasks,
    is_one_causal_call,
    prefill_masks,
    uses_fused_sdpa,
)
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.kernels.shared_blocks import shared_pieces
from hpu_attn.attention.kernels.softmax import Attended, joined
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.step_time import FUSED_SDPA, PLAIN_OPERATORS, KernelCosts, Shape
from hpu_attn.config.errors import InputError
from hpu_attn.device.base import Device
from hpu_attn.device.uploads import uploaded


class Part(NamedTuple):
    """One part of a step's plan, on the device."""

    shape: Shape
    index: Any  # a DecodeIndex or PrefillIndex of tensors
    masks: dict[str, Any]  # by the kind of layer, so that a step builds each kind's once
    positions: Tensor | None = None  # of its tokens, which only chunked layers need

    @classmethod
    def on(cls, device: torch.device, shape: Shape, index: Any) -> "Part":
        """Upload an index of arrays."""
        return cls(shape, uploaded(index, device), {})


@dataclass(frozen=True)
class Kernel:
    """One layer's attention."""

    name: str  # "portable" or "fused"
    layout: CacheLayout
    heads: int
    scoring: Scoring
    arithmetic: Arithmetic
    build: str | None = field(init=False)  # of the fused kernel

    def __post_init__(self) -> None:
        object.__setattr__(self, "build", native.build() if self.name == "fused" else None)

    @property
    def costs(self) -> KernelCosts:
        if self.name == "fused":
            return fused_costs(self.heads // self.layout.num_kv_heads)
        by_fused_sdpa = uses_fused_sdpa(self.layout, self.scoring, self.arithmetic)
        return FUSED_SDPA if by_fused_sdpa else PLAIN_OPERATORS

    def has_cheap_lse(self, shape: Shape) -> bool:
        """Whether the log-sum-exp comes with the usual program for this shape."""
        if self.name == "fused" or isinstance(shape, DecodeShape):
            return True
        return not is_one_causal_call(shape, self.layout, self.scoring, self.arithmetic)

    def masks(self, part: Part, dtype: torch.dtype, with_lse: bool = False) -> Any:
        """What this layer needs beside the index, for queries of `dtype`. The part keeps it."""
        if self.name == "fused":
            return None
        if not (with_lse or self.has_cheap_lse(part.shape)):
            return PrefillMasks((), ())
        layout, scoring, arithmetic = self.layout, self.scoring, self.arithmetic
        options = [x is None for x in (scoring.slopes, scoring.softcap, scoring.sinks)]
        options.append(scoring.chunked)
        sizes = self.heads, layout.num_kv_heads, layout.head_size, layout.value_size
        kind = f"{scoring.window} {options} {sizes} {dtype} {int(arithmetic.precision(dtype))}"
        if kind not in part.masks:
            part.masks[kind] = self._new_masks(part, dtype)
        return part.masks[kind]

    def run(self, query: Tensor, cache: KVCache, parts: Sequence[Part]) -> Tensor:
        """[tokens, heads, head_size] in and out: the parts' tokens end to end, padding included."""
        if len(parts) == 1:
            return self.attend(query, cache, parts[0]).output
        queries = query.split([part.shape.tokens for part in parts])
        return joined([self.attend(queries[i], cache, x).output for i, x in enumerate(parts)])

    def attend(self, query: Tensor, cache: KVCache, part: Part, with_lse: bool = False) -> Attended:
        shape, index, scoring, arithmetic = part.shape, part.index, self.scoring, self.arithmetic
        if self.build:
            windows = scoring.windows(part.positions)
            return fused(query, cache, shape, index, scoring, windows, self.build)
        masks = self.masks(part, query.dtype, with_lse)
        if isinstance(shape, DecodeShape):
            return decode(query, cache, shape, index, masks, scoring, arithmetic, with_lse)
        return prefill(query, cache, shape, index, masks, scoring, arithmetic, with_lse)

    def _new_masks(self, part: Part, dtype: torch.dtype) -> Any:
        shape, index, windows = part.shape, part.index, self.scoring.windows(part.positions)
        layout, heads, scoring, arithmetic = self.layout, self.heads, self.scoring, self.arithmetic
        if not isinstance(shape, DecodeShape):
            return prefill_masks(shape, index, windows, layout, heads, dtype, scoring, arithmetic)
        shared: Any = ()
        if index.shared is not None:
            shared = shared_pieces(index.shared, windows, layout, heads, dtype, scoring, arithmetic)
        return decode_masks(
            shape, index, windows, layout.block_size, dtype, scoring, arithmetic, shared
        )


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
