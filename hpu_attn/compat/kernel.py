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
from hpu_attn.kernels.softmax import Partial, attend, finish, merge_rows, sum_by_row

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

    block_bias = block_bias[:, None, None]
    visible = block_bias > torch.finfo(block_bias.dtype).min
    bias = block_bias.float()
    if position_bias is not None:
        sizes = {"entries": entries, "heads": heads, "block_size": block_size}
        arguments.check_shape("position_bias", position_bias, **sizes)
        bias = bias + position_bias.float().unflatten(1, (kv_heads, group))

    keys = arguments.fetch(keys_fetch_func, key_cache, block_list, k_scales)
    values = arguments.fetch(values_fetch_func, value_cache, block_list, v_scales)
    # Entries that nobody owns belong to one more row, which is dropped at the end.
    rows = torch.where(block_groups < 0, batch, block_groups).long()
    mapping = torch.nn.functional.pad(block_mapping.float(), (0, 1))

    # The host scales the query first. We do so by a power of two, which rounds nothing.
    early = 2.0 ** math.floor(math.log2(abs(scale))) if scale else 1.0
    grouped, poison = _split_off_poison(grouped.float() * early)
    queries = _route(batch2block_matmul_op, mapping[:, :batch], grouped)

    def read(tile: slice) -> Partial:
        products = matmul_qk_op(queries[tile], _head_major(keys[tile]).mT).float()
        # Select, not multiply: the host's cache may hold NaN in a stale slot.
        seen = torch.where(visible[tile].mT, _head_major(values[tile]), 0)
        logits = products * (scale / early) + bias[tile]
        return attend(logits, visible[tile], lambda weights: matmul_av_op(weights, seen).float())

    def add_up(weighted: Tensor, totals: Tensor) -> Tensor:
        # The host's module expects values that are already divided by their row's total.
        totals = totals.clamp(min=1)
        shares, lost = _split_off_poison(weighted / totals.index_select(0, rows))
        summed = _route(block2batch_matmul_op, mapping.T, shares)
        return summed * (totals + sum_by_row(lost, rows, batch + 1))

    # By class, so as not to open a device in a process that belongs to the host.
    tile_elements = (CpuDevice if query.is_cpu else Device).tile_elements
    step = max(1, tile_elements // (block_size * kv_heads * head_size))
    tiles = [read(slice(i, i + step)) for i in range(0, max(1, entries), step)]
    pieces = tiles[0] if len(tiles) == 1 else Partial(*map(torch.cat, zip(*tiles, strict=True)))
    merged = merge_rows(pieces, rows, batch + 1, add_up)
    # A padded row's query is anything at all, and must not show.
    poison = torch.where(merged.total[:batch] > 0, poison, 0)
    return (finish(merged, sinks)[:batch] + poison).flatten(1, 2).to(query.dtype)


def _head_major(blocks: Tensor) -> Tensor:
    """[n, kv_heads, block_size, size] in float32, since a matmul rounds to its factors' type."""
    return blocks.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)


def _split_off_poison(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors made finite, and for each a term to add back: NaN if it was not, or else 0.

    In a one-hot matmul, 0 * NaN would carry one request's NaN to every other.
    """
    return vectors.nan_to_num(0, 0, 0), (vectors * 0).sum(-1, keepdim=True)


def _route(matmul: Matmul, one_hot: Tensor, vectors: Tensor) -> Tensor:
    return matmul(one_hot, vectors.flatten(1)).float().unflatten(1, vectors.shape[1:])
