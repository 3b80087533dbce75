"""The CPU's fused kernel (csrc/), as torch operators so that graphs can hold it.

It reads each key where it lies, whichever path planned it, and skips all that is masked.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hpu_attn.attention import native
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.kernels.softmax import Attended
from hpu_attn.attention.planning.decode import DecodeIndex, DecodeShape
from hpu_attn.attention.planning.prefill import PrefillIndex, PrefillShape
from hpu_attn.attention.planning.step_time import KernelCosts
from hpu_attn.device.custom_ops import define_operator

_PANEL = 24  # Shared blocks meet so many query heads at once, however few of them are real.


def fused_costs(group: int) -> KernelCosts:
    """It skips padding, and the queries that do not read a shared block."""
    return KernelCosts(0.0, max(2.0, _PANEL / group / 2), 0.0)


def _results(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    heads = query.shape[:2]
    return query.new_empty(*heads, value.shape[2]), query.new_empty(heads, dtype=torch.float32)


def _define(name: str) -> Callable[..., tuple[Tensor, Tensor]]:
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        slopes: Tensor | None,
        sinks: Tensor | None,
        windows: Tensor | None,
        window: int,
        scale: float,
        softcap: float,
        value_scale: float,
        index: list[Tensor],
        sizes: list[int],
        build: str,
    ) -> tuple[Tensor, Tensor]:
        query = query.contiguous()
        out, lse = _results(query, key, value)
        tensors = (out, lse, query, key, value, slopes, sinks, windows)
        geometry = (native.DTYPE_CODES[key.dtype], *query.shape, *value.shape[1:], window)
        rest = (scale, softcap, value_scale, torch.get_num_threads(), query.dtype == torch.bfloat16)
        if not native.call(name, *tensors, *geometry, *rest, *index, *sizes, build=build):
            raise MemoryError("The fused kernel could not allocate its workspace.")
        return out, lse

    return define_operator(name, attend, fake=_results)


_DECODE, _PREFILL = _define("decode"), _define("prefill")


def fused(
    query: Tensor,
    cache: KVCache,
    shape: DecodeShape | PrefillShape,
    index: DecodeIndex | PrefillIndex,
    scoring: Scoring,
    windows: Tensor | None,
    build: str,
) -> Attended:
    """The query is [shape.tokens, heads, head_size]. The index's tensors are contiguous."""
    if isinstance(shape, PrefillShape):
        operator, tensors, sizes = _PREFILL, [*index], [shape.queries, shape.context]
    else:
        assert isinstance(index, DecodeIndex)
        # With no shared blocks their two tensors are not read, so any will do.
        operator, tensors = _DECODE, [*index[:3], *(index.shared or index[:2])]
        sizes = [shape.sliced, shape.entries, shape.queries, shape.shared, cache.layout.block_size]
    widened = query.dtype == torch.float16  # The C++ takes float32 and bfloat16 queries.
    out, lse = operator(
        query.float() if widened else query,
        cache.key,
        cache.value,
        scoring.slopes,
        scoring.sinks,
        windows,
        scoring.window or 0,
        scoring.scale * float(cache.key_scale),
        scoring.softcap or 0.0,
        float(cache.value_scale),
        tensors,
        sizes,
        build,
    )
    return Attended(out.half() if widened else out, lse)
