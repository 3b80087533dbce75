"""Wraps the CPU's fused kernel (native/csrc) in torch operators, so that graphs can hold it.

It reads each key where it lies, whichever path planned it, and skips all that is masked.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hpu_attn import native
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.kernels.softmax import Attended
from hpu_attn.attention.planning.decode import DecodeIndex, DecodeShape
from hpu_attn.attention.planning.prefill import PrefillIndex, PrefillShape
from hpu_attn.device.custom_ops import define_operator


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    num_tokens, num_heads, _head_size = query.shape
    output = query.new_empty((num_tokens, num_heads, value.shape[2]))
    lse = query.new_empty((num_tokens, num_heads), dtype=torch.float32)
    return output, lse


def _define(name: str) -> Callable[..., tuple[Tensor, Tensor]]:
    """Make an operator of the C function `decode` or `prefill` in native/csrc/baseline.cpp."""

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
        output, lse = _empty_results(query, key, value)
        # These are the fields of `Problem` there, and then those of the index.
        tensors = map(native.address, (output, lse, query, key, value, slopes, sinks, windows))
        _slots, kv_heads, value_size = value.shape
        geometry = (*query.shape, kv_heads, value_size, window)
        factors = (scale, softcap, value_scale)
        options = (torch.get_num_threads(), query.dtype == torch.bfloat16)
        problem = (*tensors, *geometry, *factors, *options)
        dtype = native.DTYPE_CODES[key.dtype]
        addresses = map(Tensor.data_ptr, index)
        if not native.call(name, *problem, *addresses, *sizes, dtype, build=build):
            raise MemoryError("The fused kernel could not allocate its workspace.")
        return output, lse

    return define_operator(name, attend, fake=_empty_results)


_DECODE = _define("decode")
_PREFILL = _define("prefill")


def fused_attention(
    query: Tensor,
    cache: KVCache,
    shape: DecodeShape | PrefillShape,
    index: DecodeIndex[Tensor] | PrefillIndex[Tensor],
    scoring: Scoring,
    query_windows: Tensor | None,
    build: str,
) -> Attended:
    """The query is [shape.tokens, heads, head_size]. The index's tensors are contiguous."""
    if isinstance(shape, PrefillShape):
        assert isinstance(index, PrefillIndex)
        operator = _PREFILL
        tensors = [index.slots, index.first_keys, index.query_lens]
        sizes = [shape.queries, shape.context]
    else:
        assert isinstance(index, DecodeIndex)
        operator = _DECODE
        tensors = [index.gathered_blocks, index.rows, index.query_offsets]
        if index.shared is None:  # Its two tensors are then not read, so any will do.
            tensors += [index.gathered_blocks, index.rows]
        else:
            tensors += [index.shared.blocks, index.shared.query_offsets]
        sizes = [shape.sliced, shape.entries, shape.queries, shape.shared, cache.layout.block_size]

    is_float16 = query.dtype == torch.float16  # The C++ takes only float32 and bfloat16 queries.
    output, lse = operator(
        query.float() if is_float16 else query,
        cache.key,
        cache.value,
        scoring.slopes,
        scoring.sinks,
        query_windows,
        scoring.window or 0,
        scoring.scale * float(cache.key_scale),
        scoring.softcap or 0.0,
        float(cache.value_scale),
        tensors,
        sizes,
        build,
    )
    if is_float16:
        output = output.half()
    return Attended(output, lse)
