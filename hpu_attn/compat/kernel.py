"""`flat_pa`: decode over the host's cache and metadata, through the host's own modules.

The modules are where FP8 hooks in, with scales calibrated on the host's kernel. So each is given
numbers no larger than that kernel would give it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hpu_attn.compat import arguments
from hpu_attn.device.base import Device
from hpu_attn.device.cpu import CpuDevice
from hpu_attn.kernels.softmax import Partial, attend, finish, merge_rows

Matmul = Callable[[Tensor, Tensor], Tensor]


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
    entries, heads = block_list.shape[0], kv_heads * group
    arguments.check_shape("block_mapping", block_mapping, entries=entries, batch=batch)
    arguments.check_shape("block_groups", block_groups, entries=entries)
    arguments.check_shape("block_bias", block_bias, entries=entries, block_size=block_size)
    if sinks is not None:
        arguments.check_shape("sinks", sinks, heads=heads)
        sinks = sinks.float()

    # An entry that nobody owns joins some row, with every slot hidden.
    rows = block_groups.clamp(0, batch - 1)
    visible = (block_bias > torch.finfo(block_bias.dtype).min) & (rows == block_groups)[:, None]
    rows, mapping = rows.long(), block_mapping.float()

    # The host scales the query first. We do so by a power of two, which rounds nothing.
    early = 2.0 ** math.floor(math.log2(abs(scale))) if scale else 1.0
    grouped = grouped.float() * early
    bias = block_bias.view(entries, 1, 1, block_size) + _poison(grouped).index_select(0, rows)
    if position_bias is not None:
        sizes = {"entries": entries, "heads": heads, "block_size": block_size}
        arguments.check_shape("position_bias", position_bias, **sizes)
        bias = bias + position_bias.float().unflatten(1, (kv_heads, group))
    inputs = (
        _route(batch2block_matmul_op, mapping, grouped),
        arguments.fetch(keys_fetch_func, key_cache, block_list, k_scales),
        arguments.fetch(values_fetch_func, value_cache, block_list, v_scales),
        bias,
        visible.view(entries, 1, 1, block_size),
    )

    def read(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, seen: Tensor) -> Partial:
        # Widened, since a matmul rounds its result to the type of its factors.
        products = matmul_qk_op(queries, _head_major(keys, torch.float32).mT)
        values = _head_major(values, _weighing_type(values))
        # A NaN value goes by way of its logit, which `attend` drops if the slot is stale.
        logits = torch.add(bias + _poison(values).mT, products, alpha=scale / early)
        values.nan_to_num_(0, 0, 0)
        return attend(logits, seen, lambda p: matmul_av_op(p.to(values.dtype), values).float())

    def add_up(weighted: Tensor, totals: Tensor) -> Tensor:
        # The host's module expects values that are already divided by their row's total.
        totals = totals.clamp(min=1)
        shares = weighted / totals.index_select(0, rows)
        return _route(block2batch_matmul_op, mapping.T, shares) * totals

    # By class, so as not to open a device in a process that belongs to the host.
    tile_elements = (CpuDevice if query.is_cpu else Device).tile_elements
    step = max(1, tile_elements // (block_size * kv_heads * head_size))
    if entries <= step:
        pieces = read(*inputs)
    else:
        tiles = map(read, *(tensor.split(step) for tensor in inputs))
        pieces = Partial(*map(torch.cat, zip(*tiles, strict=True)))
    pieces = Partial(pieces.peak, pieces.total + _poison(pieces.values), pieces.values)
    return finish(merge_rows(pieces, rows, batch, add_up), sinks).flatten(1, 2).to(query.dtype)


def _weighing_type(values: Tensor) -> torch.dtype:
    """A CPU is faster in float32. An accelerator is spared the traffic of a widened V."""
    return torch.bfloat16 if values.dtype == torch.bfloat16 and not values.is_cpu else torch.float32


def _head_major(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy as [n, kv_heads, block_size, size]."""
    return blocks.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format, copy=True)


def _poison(vectors: Tensor) -> Tensor:
    """NaN for each vector that is not finite, or else 0: what is added back after cleaning it."""
    sums = vectors.sum(-1, keepdim=True)
    return sums - sums


def _route(matmul: Matmul, one_hot: Tensor, vectors: Tensor) -> Tensor:
    """`one_hot @ vectors`. These are first made finite in place: 0 * NaN would reach every row."""
    flat = vectors.nan_to_num_(0, 0, 0).flatten(1)
    return matmul(one_hot, flat).float().view(-1, *vectors.shape[1:])
