"""The CPU's fused kernel (csrc/), as torch operators so that graphs can hold it.

It reads each key where it lies, whichever path planned it, and skips all that is masked.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hpu_attn.cache.storage import KVCache
from hpu_attn.device import native
from hpu_attn.kernels.scoring import Scoring
from hpu_attn.planning.decode import DecodeIndex, DecodeShape
from hpu_attn.planning.prefill import PrefillIndex, PrefillShape


def _define(name: str) -> Callable[..., Tensor]:
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        slopes: Tensor | None,
        sinks: Tensor | None,
        window: int,
        scale: float,
        softcap: float,
        value_scale: float,
        index: list[Tensor],
        sizes: list[int],
    ) -> Tensor:
        query = query.contiguous()
        out = torch.empty_like(query)
        tensors = (out, query, key, value, slopes, sinks)
        geometry = (native.DTYPE_CODES[key.dtype], *query.shape, key.shape[1], window)
        rest = (scale, softcap, value_scale, torch.get_num_threads(), query.dtype == torch.bfloat16)
        if not native.call(name, *tensors, *geometry, *rest, *index, *sizes):
            raise MemoryError("The fused kernel could not allocate its workspace.")
        return out

    return native.define_operator(name, attend, fake=lambda query, *_: query.new_empty(query.shape))


_DECODE, _PREFILL = _define("decode"), _define("prefill")


def fused(
    query: Tensor,
    cache: KVCache,
    shape: DecodeShape | PrefillShape,
    index: DecodeIndex | PrefillIndex,
    scoring: Scoring,
) -> Tensor:
    """[shape.tokens, heads, head_size] in and out. The index's tensors are contiguous."""
    if isinstance(shape, DecodeShape):
        operator = _DECODE
        sizes = [shape.sliced, shape.blocks, shape.queries, cache.layout.block_size]
    else:
        operator, sizes = _PREFILL, [shape.queries, shape.context]
    widened = query.dtype == torch.float16  # The C++ takes float32 and bfloat16 queries.
    out = operator(
        query.float() if widened else query,
        cache.key,
        cache.value,
        scoring.slopes,
        scoring.sinks,
        scoring.window or 0,
        scoring.scale * cache.key_scale,
        scoring.softcap or 0.0,
        cache.value_scale,
        list(index),
        sizes,
    )
    return out.half() if widened else out
