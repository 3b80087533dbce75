"""Runs plans on the device. The library, the worker and the benchmarks all come through here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn import native
from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.config import KernelConfig
from hpu_attn.attention.kernels.fused import fused_attention
from hpu_attn.attention.kernels.portable_decode import DecodeMasks, PortableDecode, decode_masks
from hpu_attn.attention.kernels.portable_prefill import PortablePrefill
from hpu_attn.attention.kernels.prefill_masks import PrefillMasks, prefill_masks
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.kernels.softmax import Attended, joined
from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.decode import DecodeIndex, DecodeShape
from hpu_attn.attention.planning.prefill import PrefillIndex, PrefillShape
from hpu_attn.attention.planning.shapes import Shape
from hpu_attn.config.errors import InputError
from hpu_attn.cost.model_size import AttentionSize, Program
from hpu_attn.device.base import Device
from hpu_attn.device.uploads import uploaded

Masks = DecodeMasks | PrefillMasks


class Part(NamedTuple):
    """One part of a step's plan on the device, which is one call of a kernel."""

    shape: Shape
    index: DecodeIndex[Tensor] | PrefillIndex[Tensor]  # type: ignore[assignment]
    masks: dict[str, Masks]  # by the kind of layer, so that a step builds each kind's once
    positions: Tensor | None = None  # of its tokens, which only chunked layers need

    @classmethod
    def on(
        cls, device: torch.device, shape: Shape, index: DecodeIndex[Ints] | PrefillIndex[Ints]
    ) -> "Part":
        """Upload an index from the host."""
        return cls(shape, uploaded(index, device), masks={})


@dataclass(frozen=True)
class Kernel:
    """One layer's attention, by the portable or the fused kernel."""

    name: str  # "portable" or "fused"
    layout: CacheLayout
    heads: int
    scoring: Scoring
    arithmetic: Arithmetic
    build: str | None = field(init=False)  # of the fused kernel; None for the portable one
    _config: KernelConfig = field(init=False, repr=False)

    def __post_init__(self) -> None:
        build = native.build() if self.name == "fused" else None
        config = KernelConfig(self.layout, self.heads, self.scoring, self.arithmetic)
        object.__setattr__(self, "build", build)
        object.__setattr__(self, "_config", config)

    @property
    def size(self) -> AttentionSize:
        """What the model of time must know of this layer."""
        layout = self.layout
        program: Program = "fused_sdpa" if self._config.uses_fused_sdpa else "plain"
        token_elements = layout.num_kv_heads * (layout.head_size + layout.value_size)
        return AttentionSize(
            layers=1,
            heads=self.heads,
            kv_heads=layout.num_kv_heads,
            head_size=layout.head_size,
            value_size=layout.value_size,
            token_bytes=token_elements * layout.dtype.itemsize,
            window=self.scoring.window,
            program="cpu" if self.name == "fused" else program,
        )

    def has_cheap_lse(self, shape: Shape) -> bool:
        """Whether the log-sum-exp comes with the usual program for this shape."""
        if self.name == "fused" or isinstance(shape, DecodeShape):
            return True
        return not self._config.is_one_causal_call(shape)

    def masks(self, part: Part, dtype: torch.dtype, with_lse: bool = False) -> Masks | None:
        """Return what this layer needs beside the index, for queries of `dtype`.

        The part keeps the masks, so later layers of the same kind find them there.
        """
        if self.name == "fused":
            return None
        if not (with_lse or self.has_cheap_lse(part.shape)):  # It is one causal call.
            return PrefillMasks(tiles=(), masks=())
        kind = self._kind(dtype)
        if kind not in part.masks:
            part.masks[kind] = self._build_masks(part, dtype)
        return part.masks[kind]

    def run(self, query: Tensor, cache: KVCache, parts: Sequence[Part]) -> Tensor:
        """Attend with [tokens, heads, head_size]: the parts' tokens end to end, with padding."""
        if len(parts) == 1:
            return self.attend(query, cache, parts[0]).output
        queries = query.split([part.shape.tokens for part in parts])
        return joined([self.attend(queries[i], cache, part).output for i, part in enumerate(parts)])

    def attend(self, query: Tensor, cache: KVCache, part: Part, with_lse: bool = False) -> Attended:
        """Run one part. The query is [part.shape.tokens, heads, head_size]."""
        shape = part.shape
        index = part.index
        if self.build:
            windows = self._query_windows(part)
            return fused_attention(query, cache, shape, index, self.scoring, windows, self.build)

        masks = self.masks(part, query.dtype, with_lse)
        if isinstance(shape, DecodeShape):
            assert isinstance(index, DecodeIndex)
            assert isinstance(masks, DecodeMasks)
            return PortableDecode(self._config, cache, shape, index, masks).run(query, with_lse)
        assert isinstance(index, PrefillIndex)
        assert isinstance(masks, PrefillMasks)
        return PortablePrefill(self._config, cache, shape, index, masks).run(query, with_lse)

    def _kind(self, dtype: torch.dtype) -> str:
        """Name all that a layer's masks depend on. Layers of one kind share them."""
        scoring = self.scoring
        layout = self.layout
        options = [option is None for option in (scoring.slopes, scoring.softcap, scoring.sinks)]
        sizes = (self.heads, layout.num_kv_heads, layout.head_size, layout.value_size)
        precision = int(self.arithmetic.precision(dtype))
        return f"{scoring.window} {scoring.chunked} {options} {sizes} {dtype} {precision}"

    def _query_windows(self, part: Part) -> Tensor | None:
        packed = part.index.windows if isinstance(part.index, PrefillIndex) else None
        return self.scoring.query_windows(part.positions, packed)

    def _build_masks(self, part: Part, dtype: torch.dtype) -> Masks:
        windows = self._query_windows(part)
        if isinstance(part.shape, PrefillShape):
            assert isinstance(part.index, PrefillIndex)
            return prefill_masks(self._config, part.shape, part.index, windows, dtype)
        assert isinstance(part.index, DecodeIndex)
        return decode_masks(self._config, part.shape, part.index, windows, dtype)


def choose_kernel(asked: str | None, device: Device) -> str:
    """Return the kernel asked for if it can run here, and by default the device's fastest."""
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
