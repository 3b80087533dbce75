"""Decode as static-shape tensor operations. The two paths differ only in how they fetch blocks.

Decode is bound by memory, so what counts is each pass over the logits or over the entries' results.
Tensors are [entries or rows, kv_heads, queries, group, keys or head_size], where a group is the
query heads that share one KV head. A product takes the queries and the group as one dimension.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.attention.cache.fp8 import is_one
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.config import KernelConfig
from hpu_attn.attention.kernels.dense import with_key_scale
from hpu_attn.attention.kernels.shared_blocks import SharedPiece, attend_shared, shared_pieces
from hpu_attn.attention.kernels.softmax import (
    HIDDEN,
    TINY,
    Attended,
    Partial,
    Sums,
    add_piece,
    joined,
    max_by_row,
    sum_by_row,
)
from hpu_attn.attention.planning.decode import DecodeIndex, DecodeShape

# A range of entries, and their blocks of K or V as [entries, kv_heads, block_size, head_size].
_Fetched = tuple[slice, Tensor]


class DecodeMasks(NamedTuple):
    """What the layers of a step need beside its index. It is the same for all of one kind."""

    hidden: Tensor  # [entries, 1, queries, 1, block_size]: true where a query does not see a slot
    distances: Tensor | None  # the same shape, for ALiBi
    one_hot: Tensor | None  # [rows, entries]: 1 where the entry is the row's
    shared: tuple[SharedPiece, ...]


class _Queries(NamedTuple):
    """A decode's queries, ready to meet the keys."""

    by_row: Tensor
    by_entry: Tensor  # [entries, kv_heads, queries x group, head_size]
    scale: float  # what is left to apply to the products
    fp8_scales: Tensor | None  # if they are in FP8: [entries, kv_heads, queries x group, 1]
    lost_nan: bool  # whether `by_entry` has finite numbers in place of NaN and Inf


def decode_masks(
    config: KernelConfig,
    shape: DecodeShape,
    index: DecodeIndex[Tensor],
    query_windows: Tensor | None,
    dtype: torch.dtype,
) -> DecodeMasks:
    """Build the masks for queries of `dtype`. `query_windows` is from `Scoring.query_windows`."""
    scoring = config.scoring
    shared: tuple[SharedPiece, ...] = ()
    if index.shared is not None:
        shared = shared_pieces(config, index.shared, query_windows, dtype)

    offsets = index.query_offsets[:, None, :, None, None]
    slots = torch.arange(config.layout.block_size, device=offsets.device)
    one_hot = None
    if config.arithmetic.merges_by_product:
        rows = torch.arange(shape.rows, device=offsets.device)
        one_hot = (rows[:, None] == index.rows).to(config.arithmetic.merge_dtype(dtype))
    if scoring.window is None and scoring.slopes is None:
        return DecodeMasks(slots > offsets, None, one_hot, shared)

    distances = offsets - slots
    alibi_distances = scoring.alibi_distances(distances)
    if query_windows is not None:
        query_windows = query_windows.view(shape.rows, 1, -1, 1, 1).index_select(0, index.rows)
    return DecodeMasks(scoring.hidden(distances, query_windows), alibi_distances, one_hot, shared)


@dataclass(frozen=True)
class PortableDecode:
    """One layer's decode in one step."""

    config: KernelConfig
    cache: KVCache
    shape: DecodeShape
    index: DecodeIndex[Tensor]
    masks: DecodeMasks

    def run(self, query: Tensor, with_lse: bool) -> Attended:
        """The query is [shape.tokens, heads, head_size]."""
        if self.shape.entries == 0:
            return self._run_all_shared(query, with_lse)
        scoring = self.config.scoring
        sums = self._attend_entries(query)
        if self.index.shared is not None:
            sums = add_piece(sums, self._attend_shared(query))
        row_max, row_sum, values = sums
        lse = scoring.log_sum_exp(row_max, row_sum) if with_lse else None
        if scoring.sinks is not None:
            row_sum = row_sum + scoring.sink_weights(row_max)
        if not is_one(self.cache.value_scale):
            row_sum = row_sum / self.cache.value_scale
        return Attended(self._by_token(values / row_sum, query.dtype), lse)

    def _run_all_shared(self, query: Tensor, with_lse: bool) -> Attended:
        """Prompts that lie end to end run so. Their output is already divided by its row's sum."""
        scoring = self.config.scoring
        row_max, row_sum, output = self._attend_shared(query)
        lse = scoring.log_sum_exp(row_max, row_sum) if with_lse else None
        factor = self.cache.value_scale
        if scoring.sinks is not None:
            factor = factor * row_sum / (row_sum + scoring.sink_weights(row_max))
        if not is_one(factor):
            output = output * factor
        return Attended(self._by_token(output, query.dtype), lse)

    def _attend_shared(self, query: Tensor) -> Partial:
        assert self.index.shared is not None
        blocks = self.index.shared.blocks
        return attend_shared(self.config, self.cache, query, self.shape, blocks, self.masks.shared)

    def _attend_entries(self, query: Tensor) -> Sums:
        """Attend within each entry's block, and then add up the entries of each row."""
        arithmetic = self.config.arithmetic
        entry_rows = self.index.rows
        by_query = (self.shape.queries, -1)
        rank = self.cache.layout.kv_lora_rank
        in_fp8 = arithmetic.multiplies_in_fp8(query.dtype, self.cache.layout.dtype)
        queries = self._prepare_queries(query, in_fp8)

        # Q @ K.
        keys: Iterable[_Fetched] = self._fetch(self.cache.key)
        if rank:  # A latent holds V too, so one fetch serves both products.
            keys = list(keys)
        products = joined([self._products(queries, entries, blocks) for entries, blocks in keys])
        products = products.unflatten(2, by_query)
        logits = self.config.scoring.logits(products, queries.scale, self.masks.distances)

        # The softmax. Select, not add: a stale key may give a NaN logit, and NaN - inf is NaN.
        logits.masked_fill_(self.masks.hidden, HIDDEN)
        block_max = logits.amax(-1, keepdim=True)
        row_max = max_by_row(block_max, entry_rows, self.shape.rows)
        row_max_by_entry = row_max.index_select(0, entry_rows)
        # With the row's maximum taken before the exp, the entries' results add up as they are. FP8
        # lacks the range for that, so there each block takes its maximum, and is rescaled below.
        logits.sub_(block_max if in_fp8 else row_max_by_entry)
        weights = arithmetic.as_weights(arithmetic.exp_(logits), query.dtype)
        block_sums = weights.sum(-1, keepdim=True, dtype=torch.float32)

        # The weights @ V.
        values: Iterable[_Fetched]
        if rank:
            values = [(entries, latents[..., :rank]) for entries, latents in keys]
        else:
            values = self._fetch(self.cache.value)
        outputs = joined([self._weigh(weights, entries, blocks) for entries, blocks in values])
        outputs = outputs.unflatten(2, by_query)
        if in_fp8:
            rescale = (block_max - row_max_by_entry).exp_().to(outputs.dtype)
            outputs.mul_(rescale)
            block_sums.mul_(rescale)

        row_sum = sum_by_row(block_sums, entry_rows, self.shape.rows, start=TINY)
        if queries.lost_nan:  # A query that was not finite must still give NaN, as 0 * it does.
            row_sum = row_sum + (queries.by_row * 0).sum(-1, keepdim=True)
        return Sums(row_max, row_sum, self._sum_outputs_by_row(outputs))

    def _prepare_queries(self, query: Tensor, in_fp8: bool) -> _Queries:
        """Scale the queries, and give each entry a copy of its row's."""
        arithmetic = self.config.arithmetic
        entry_rows = self.index.rows
        scale = self.config.scoring.scale
        fp8_scales = None
        if in_fp8:
            query, fp8_scales = arithmetic.quantise_query(query, scale * self.cache.key_scale)
            fp8_scales = self._by_row(fp8_scales).flatten(2, 3).index_select(0, entry_rows)
            scale = 1.0
        else:
            query, scale = with_key_scale(query, self.cache, scale)
            query, scale = arithmetic.prescale(query, scale)
        by_row = self._by_row(query)

        one_hot = self.masks.one_hot
        if one_hot is None or in_fp8 or not self.cache.layout.kv_lora_rank:
            by_entry = by_row.flatten(2, 3).index_select(0, entry_rows)
            return _Queries(by_row, by_entry, scale, fp8_scales, lost_nan=False)
        # Latent queries can be as large as a block, and a product writes them without a read.
        # Only finite numbers may enter it, since 0 * NaN would reach every entry.
        finite = by_row.to(one_hot.dtype).nan_to_num().flatten(1)
        by_entry = (one_hot.T @ finite).view(-1, *by_row.shape[1:]).flatten(2, 3)
        return _Queries(by_row, by_entry, scale, fp8_scales, lost_nan=True)

    def _by_row(self, by_token: Tensor) -> Tensor:
        """Turn [tokens, heads, size] into [rows, kv_heads, queries, group, size]."""
        kv_heads = self.cache.layout.num_kv_heads
        size = by_token.shape[-1]
        by_row = by_token.reshape(self.shape.rows, self.shape.queries, kv_heads, -1, size)
        return by_row.transpose(1, 2)

    def _by_token(self, by_row: Tensor, dtype: torch.dtype) -> Tensor:
        """Turn the rows' results into [tokens, heads, value_size]."""
        by_query = by_row.to(dtype).transpose(1, 2)
        return by_query.reshape(self.shape.tokens, -1, self.cache.layout.value_size)

    def _fetch(self, stored: Tensor) -> Iterator[_Fetched]:
        """Yield the entries' blocks of K or V in tiles: first the sliced, and then the gathered."""
        arithmetic = self.config.arithmetic
        sliced = self.shape.sliced
        blocks = self.cache.by_block(stored)
        tile = max(1, arithmetic.tile_elements // self.cache.layout.block_elements)

        slice_tile = max(1, sliced) if arithmetic.reads_slices_whole else tile
        for start in range(0, sliced, slice_tile):
            entries = slice(start, min(start + slice_tile, sliced))
            yield entries, blocks[entries].transpose(1, 2)
        for start in range(0, self.shape.gathered, tile):
            ids = self.index.gathered_blocks[start : start + tile]
            entries = slice(sliced + start, sliced + start + tile)
            yield entries, blocks.index_select(0, ids).transpose(1, 2)

    def _products(self, queries: _Queries, entries: slice, keys: Tensor) -> Tensor:
        arithmetic = self.config.arithmetic
        query = queries.by_entry[entries]
        if queries.fp8_scales is None:
            return arithmetic.products(query, keys.mT)
        return arithmetic.fp8_products(query, keys.mT, queries.fp8_scales[entries])

    def _weigh(self, weights: Tensor, entries: slice, values: Tensor) -> Tensor:
        return self.config.arithmetic.weigh(weights[entries].flatten(2, 3), values)

    def _sum_outputs_by_row(self, outputs: Tensor) -> Tensor:
        if self.masks.one_hot is None:
            return sum_by_row(outputs, self.index.rows, self.shape.rows)
        # 0 * NaN would reach every row, so only finite numbers enter the product. A row that saw a
        # NaN still has it in its sum.
        by_row = self.masks.one_hot @ outputs.nan_to_num_().flatten(1)
        return by_row.view(-1, *outputs.shape[1:])
