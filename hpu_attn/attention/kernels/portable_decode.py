"""Decode as static-shape tensor operations. The two paths differ only in how they fetch.

Decode is bound by memory, so what counts is each pass over the logits or over the entries' results.
Tensors are [entries or rows, kv_heads, queries, group, keys or head_size].
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.attention.cache.fp8 import is_one
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.dense import with_key_scale
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.kernels.shared_blocks import SharedPiece, attend_shared
from hpu_attn.attention.kernels.softmax import (
    HIDDEN,
    TINY,
    Attended,
    Sums,
    add_piece,
    joined,
    max_by_row,
    sum_by_row,
)
from hpu_attn.attention.planning.decode import DecodeIndex, DecodeShape


class DecodeMasks(NamedTuple):
    """What all layers of a step derive from its index alike."""

    hidden: Tensor  # [entries, 1, queries, 1, block_size]
    distances: Tensor | None  # the same shape, for ALiBi
    one_hot: Tensor | None  # [rows, entries]: which entries are each row's
    shared: tuple[SharedPiece, ...]


def decode_masks(
    shape: DecodeShape,
    index: DecodeIndex,
    windows: Tensor | None,
    block_size: int,
    dtype: torch.dtype,
    scoring: Scoring,
    arithmetic: Arithmetic,
    shared: tuple[SharedPiece, ...],
) -> DecodeMasks:
    offsets = index.query_offsets[:, None, :, None, None]
    slots = torch.arange(block_size, device=offsets.device)
    one_hot = None
    if arithmetic.merges_by_product:
        rows = torch.arange(shape.rows, device=offsets.device)
        one_hot = (rows[:, None] == index.rows).to(arithmetic.merge_dtype(dtype))
    if scoring.window is None and scoring.slopes is None:
        return DecodeMasks(slots > offsets, None, one_hot, shared)
    distances = offsets - slots
    for_alibi = None if scoring.slopes is None else distances.float()
    if windows is not None:
        windows = windows.view(shape.rows, 1, -1, 1, 1).index_select(0, index.rows)
    return DecodeMasks(scoring.hidden(distances, windows), for_alibi, one_hot, shared)


def decode(
    query: Tensor,
    cache: KVCache,
    shape: DecodeShape,
    index: DecodeIndex,
    masks: DecodeMasks,
    scoring: Scoring,
    arithmetic: Arithmetic,
    with_lse: bool,
) -> Attended:
    """The query is [shape.tokens, heads, head_size]."""
    if index.shared is None:
        sums = _entries(query, cache, shape, index, masks, scoring, arithmetic)
    else:
        shared = attend_shared(query, cache, shape, index.shared, masks.shared, scoring, arithmetic)
        if shape.entries:
            own = _entries(query, cache, shape, index, masks, scoring, arithmetic)
            sums = add_piece(own, shared)
        else:
            sums = Sums(shared.row_max, shared.row_sum, shared.output * shared.row_sum)
    row_max, row_sum, values = sums
    lse = scoring.log_sum_exp(row_max, row_sum) if with_lse else None
    if scoring.sinks is not None:
        row_sum = row_sum + scoring.sink_weights(row_max)
    if not is_one(cache.value_scale):
        row_sum = row_sum / cache.value_scale
    output = (values / row_sum).to(query.dtype).transpose(1, 2)
    return Attended(output.reshape(shape.tokens, -1, cache.layout.value_size), lse)


def _entries(
    query: Tensor,
    cache: KVCache,
    shape: DecodeShape,
    index: DecodeIndex,
    masks: DecodeMasks,
    scoring: Scoring,
    arithmetic: Arithmetic,
) -> Sums:
    """Each row's attention over its own entries."""
    layout, dtype, rows = cache.layout, query.dtype, index.rows
    in_fp8 = arithmetic.multiplies_in_fp8(dtype, layout.dtype)
    rank = layout.kv_lora_rank

    def by_row(heads: Tensor) -> Tensor:
        sizes = shape.rows, shape.queries, layout.num_kv_heads, -1, heads.shape[-1]
        return heads.reshape(sizes).transpose(1, 2)

    if in_fp8:
        query, fp8_scales = arithmetic.as_fp8_factor(query, scoring.scale * cache.key_scale)
        fp8_scales = by_row(fp8_scales).flatten(2, 3).index_select(0, rows)
        scale = 1.0
    else:
        query, scale = with_key_scale(query, cache, scoring)
        query, scale = arithmetic.as_factor(query, scale)
    query = by_row(query)
    # Latent queries can be as large as a block, and a product writes them without a read.
    routes = masks.one_hot if rank and not in_fp8 else None
    if routes is None:
        by_entry = query.flatten(2, 3).index_select(0, rows)
    else:
        finite = query.to(routes.dtype).nan_to_num().flatten(1)
        by_entry = (routes.T @ finite).view(-1, *query.shape[1:]).flatten(2, 3)

    def fetch(stored: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Runs of entries, and their blocks as [entries, kv_heads, block_size, head_size]."""
        blocks = stored.unflatten(0, (-1, layout.block_size))
        step = max(1, arithmetic.tile_elements // layout.block_elements)
        in_place = max(1, shape.sliced) if arithmetic.reads_slices_whole else step
        for start in range(0, shape.sliced, in_place):
            entries = slice(start, min(start + in_place, shape.sliced))
            yield entries, blocks[entries].transpose(1, 2)
        for start in range(0, shape.gathered, step):
            ids = index.gathered_blocks[start : start + step]
            entries = slice(shape.sliced + start, shape.sliced + start + step)
            yield entries, blocks.index_select(0, ids).transpose(1, 2)

    def multiply(entries: slice, blocks: Tensor) -> Tensor:
        if in_fp8:
            return arithmetic.fp8_products(by_entry[entries], blocks.mT, fp8_scales[entries])
        return arithmetic.products(by_entry[entries], blocks.mT)

    keys: Iterable[tuple[slice, Tensor]] = fetch(cache.key)
    if rank:  # One gather serves both products.
        keys = list(keys)
    products = joined([multiply(entries, blocks) for entries, blocks in keys])
    logits = scoring.logits(products.unflatten(2, (shape.queries, -1)), scale, masks.distances)
    # Select, not add: a stale key may give a NaN logit, and NaN - inf is NaN.
    block_max = logits.masked_fill_(masks.hidden, HIDDEN).amax(-1, keepdim=True)
    row_max = max_by_row(block_max, rows, shape.rows)
    shift = row_max.index_select(0, rows)
    # With the row's maximum taken before the exp, the entries' results add up as they are. FP8
    # lacks the range for that, so there each block takes its own, and is rescaled afterwards.
    weights = arithmetic.exp_(logits.sub_(block_max if in_fp8 else shift))
    weights = arithmetic.as_weights(weights, dtype)
    sums = weights.sum(-1, keepdim=True, dtype=torch.float32)
    stored = [(e, k[..., :rank]) for e, k in keys] if rank else fetch(cache.value)
    values = joined([arithmetic.weigh(weights[e].flatten(2, 3), v) for e, v in stored])
    values = values.unflatten(2, (shape.queries, -1))
    if in_fp8:
        share = (block_max - shift).exp_().to(values.dtype)
        values, sums = values.mul_(share), sums.mul_(share)

    row_sum = sum_by_row(sums, rows, shape.rows, TINY)
    if routes is not None:  # A query that was not finite still gives NaN.
        row_sum = row_sum + (query * 0).sum(-1, keepdim=True)
    if masks.one_hot is None:
        return Sums(row_max, row_sum, sum_by_row(values, rows, shape.rows))
    # 0 * NaN would reach every row, so only finite numbers enter the product. A row that saw a NaN
    # still has it in its sum.
    merged = masks.one_hot @ values.nan_to_num_().flatten(1)
    return Sums(row_max, row_sum, merged.view(-1, *values.shape[1:]))
