"""`flat_pa`: decode over the host's cache and metadata, through the host's own modules.

The modules are where FP8 hooks in, with scales calibrated on the host's kernel. So each is given
numbers no larger than that kernel would give it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.attention.kernels.arithmetic import Arithmetic, CpuArithmetic
from hpu_attn.attention.kernels.softmax import HIDDEN, TINY, joined, max_by_row, sum_by_row
from hpu_attn.compat import arguments
from hpu_attn.compat.fused_softmax import fused_shares, uses_fused_softmax
from hpu_attn.compat.level import level_on
from hpu_attn.config.settings import Precision

Matmul = Callable[..., Tensor]


class _Blocks(NamedTuple):
    """Each entry's own softmax, as [entries, kv_heads, group, 1 or head_size]."""

    block_max: Tensor
    block_sum: Tensor  # float32
    values: Tensor  # weighted, but not divided by the sum


def flat_pa(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_list: Tensor,
    block_mapping: Tensor,
    block_bias: Tensor,
    block_groups: Tensor,
    scale: float,
    matmul_qk_op: Matmul,
    matmul_av_op: Matmul,
    keys_fetch_func: arguments.Fetch,
    values_fetch_func: arguments.Fetch,
    batch2block_matmul_op: Matmul = torch.matmul,
    block2batch_matmul_op: Matmul = torch.matmul,
    block_size: int | None = None,
    block_scales: Tensor | None = None,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: tuple[Tensor, Tensor] | None = None,
    **others: object,
) -> Tensor:
    """One query per sequence over a flat list of blocks. Returns [batch, heads, head_size].

    query          [batch, heads, head_size] or [batch, 1, heads * head_size]
    caches         [blocks, block_size, kv_heads, head_size] or [slots, kv_heads, head_size]
    block_mapping  [entries, batch], one-hot
    block_groups   [entries]: each entry's sequence; -1 or `batch` for padding
    block_bias     [entries, block_size], added to the logits; -inf hides a slot
    position_bias  [entries, heads, block_size], added to the logits
    sinks          [heads]: one more logit for each sequence, with no value

    `block_scales` only steers the host's guess at the largest logit. Ours is exact and needs none.
    """
    arguments.refuse_unknown(others)
    key_cache = arguments.in_blocks("key_cache", key_cache, block_size)
    value_cache = arguments.in_blocks("value_cache", value_cache, block_size)
    _, block_size, kv_heads, head_size = key_cache.shape
    grouped = arguments.grouped_query(query, kv_heads, head_size)
    batch, _, group, _ = grouped.shape
    entries = block_list.shape[0]
    heads = kv_heads * group
    arguments.check_shape("block_mapping", block_mapping, entries=entries, batch=batch)
    arguments.check_shape("block_groups", block_groups, entries=entries)
    arguments.check_shape("block_bias", block_bias, entries=entries, block_size=block_size)
    if sinks is not None:
        arguments.check_shape("sinks", sinks, heads=heads)
    if position_bias is not None:
        sizes = {"entries": entries, "heads": heads, "block_size": block_size}
        arguments.check_shape("position_bias", position_bias, **sizes)
        position_bias = position_bias.unflatten(1, (kv_heads, group))

    level, on_cpu = level_on(query.device.type, matmul_qk_op, torch.compiler.is_compiling())
    exact = level == Precision.EXACT or query.dtype != torch.bfloat16
    # The host scales the query first. The exact level does so by a power of two, which rounds
    # nothing, and applies the rest to the logits.
    early = 2.0 ** math.floor(math.log2(abs(scale))) if exact and scale else scale
    grouped = (grouped.float() if exact else grouped) * early
    query_sums = grouped.sum(-1, keepdim=True)  # They tell which queries were not finite.
    mapping = block_mapping.to(grouped.dtype)
    queries = _route(batch2block_matmul_op, mapping, grouped)
    keys = arguments.fetch(keys_fetch_func, key_cache, block_list, k_scales).transpose(1, 2)
    values = arguments.fetch(values_fetch_func, value_cache, block_list, v_scales).transpose(1, 2)
    bias = block_bias.view(entries, 1, 1, block_size)
    hidden = bias <= torch.finfo(bias.dtype).min

    def softmax(logits: Tensor, values: Tensor, tile: slice) -> _Blocks:
        if position_bias is not None:
            logits = logits + position_bias[tile]
        # Select, not only add: a stale key may give a NaN logit, and NaN - inf is NaN. Each block
        # has its own maximum, since the host's FP8 modules have little range for smaller weights.
        block_max = logits.masked_fill_(hidden[tile], HIDDEN).amax(-1, keepdim=True)
        exp_ = CpuArithmetic.exp_ if on_cpu else Arithmetic.exp_
        weights = exp_(logits.sub_(block_max)).to(values.dtype)
        block_sum = weights.sum(-1, keepdim=True, dtype=torch.float32)
        return _Blocks(block_max, block_sum, matmul_av_op(weights, values))

    def read_in_place() -> _Blocks:
        """The installer keeps the host's V finite, so neither K nor V is touched beforehand."""
        if level == Precision.FLOAT32:
            out = queries.new_empty((*queries.shape[:-1], block_size), dtype=torch.float32)
            products = matmul_qk_op(queries, keys.mT, out=out)
            return softmax(products.add_(bias), values, slice(None))
        blocks = softmax(matmul_qk_op(queries, keys.mT).add_(bias), values, slice(None))
        # This level also serves callers without the installer. A NaN in their V shows in each head
        # of its group, so one of them tells.
        _spoil_(blocks.block_sum, blocks.values[:, :, :1].sum(-1, keepdim=True))
        return blocks

    def read_copies(tile: slice) -> _Blocks:
        # Widened, since a matmul rounds its result to the type of its factors.
        products = matmul_qk_op(queries[tile], _copied(keys[tile], torch.float32).mT)
        narrow = values.dtype == torch.bfloat16 and not on_cpu
        copy = _copied(values[tile], torch.bfloat16 if narrow else torch.float32)
        # A NaN value goes by way of its logit, which is dropped if the slot is stale.
        addend = bias[tile].float() + _nan_or_zero(copy.sum(-1)[:, :, None])
        logits = torch.add(addend, products, alpha=scale / early if scale else 0)
        block_max, block_sum, weighted = softmax(logits, copy.nan_to_num_(0, 0, 0), tile)
        weighted = weighted.float()
        return _Blocks(block_max, block_sum + _nan_or_zero(weighted.sum(-1, True)), weighted)

    if exact:
        elements = (CpuArithmetic if on_cpu else Arithmetic).tile_elements
        step = max(1, elements // (block_size * kv_heads * head_size))
        tiles = [read_copies(slice(i, i + step)) for i in range(0, entries, step)]
        blocks = _Blocks(*map(joined, zip(*tiles, strict=True)))
    else:
        blocks = read_in_place()
    in_bfloat16 = blocks.block_max.dtype == torch.bfloat16
    if uses_fused_softmax(level, in_bfloat16, sinks is not None):
        output, row_sum = _merge_fused(blocks, block_groups, mapping, block2batch_matmul_op)
    else:
        output, row_sum = _merge(blocks, block_groups, mapping, sinks, block2batch_matmul_op)
    if exact:  # A row of padding is zero, whatever its query holds.
        query_sums.masked_fill_(row_sum <= TINY, 0)
    _spoil_(output, query_sums + row_sum)
    return output.flatten(1, 2).to(query.dtype)


def _merge(
    blocks: _Blocks, groups: Tensor, mapping: Tensor, sinks: Tensor | None, matmul: Matmul
) -> tuple[Tensor, Tensor]:
    """Each sequence's output, made finite, and its sum, which is NaN if it met a NaN."""
    batch = mapping.shape[1]
    dtype = blocks.values.dtype
    rows = groups.remainder(batch + 1).long()  # Padding goes to one more row.
    row_max = max_by_row(blocks.block_max, rows, batch + 1)
    share = (blocks.block_max - row_max.index_select(0, rows)).exp_()
    row_sum = sum_by_row(blocks.block_sum * share, rows, batch + 1, TINY)
    whole = row_sum
    if sinks is not None:
        whole = row_sum + (sinks.float().view(row_sum.shape[1:]) - row_max).exp()
    # The host's module expects values that are already divided by their row's sum.
    values = blocks.values.mul_(share.div_(whole.index_select(0, rows)).to(dtype))
    return _route(matmul, mapping.T, values), row_sum[:batch]


def _merge_fused(
    blocks: _Blocks, groups: Tensor, mapping: Tensor, matmul: Matmul
) -> tuple[Tensor, Tensor]:
    """Do the same by the host's fused softmax. Here a sequence's sum only tells of a NaN."""
    batch = mapping.shape[1]
    rows = groups.remainder(batch + 1).long()
    row_sum = sum_by_row(blocks.block_sum, rows, batch + 1)
    values = blocks.values.mul_(fused_shares(blocks.block_max, blocks.block_sum, groups, batch))
    return _route(matmul, mapping.T, values), row_sum[:batch]


def _copied(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    return blocks.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _nan_or_zero(sums: Tensor) -> Tensor:
    """NaN for each sum that is not finite: what is added back after cleaning its vector."""
    return sums - sums


def _spoil_(numbers: Tensor, sums: Tensor) -> None:
    """Add `_nan_or_zero(sums)` in place, by one operator: zero times NaN or Inf is NaN."""
    numbers.add_(sums, alpha=0)


def _route(matmul: Matmul, one_hot: Tensor, vectors: Tensor) -> Tensor:
    """`one_hot @ vectors`. These are first made finite in place: 0 * NaN would reach every row."""
    flat = vectors.nan_to_num_(0, 0, 0).flatten(1)
    return matmul(one_hot, flat).to(vectors.dtype).view(-1, *vectors.shape[1:])
