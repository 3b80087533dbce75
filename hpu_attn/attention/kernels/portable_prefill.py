"""Prefill over paged context as static-shape tensor operations, one tile of queries at a time.

Tensors are [rows, kv_heads, queries, group, keys or head_size], where a group is the query heads
that share one KV head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hpu_attn.attention.cache.fp8 import is_one
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels import cpu_flash, dense, fused_sdpa
from hpu_attn.attention.kernels.config import KernelConfig
from hpu_attn.attention.kernels.prefill_masks import Piece, PrefillMasks, Tile, distances_of
from hpu_attn.attention.kernels.softmax import Attended, Partial, joined, merge
from hpu_attn.attention.planning.prefill import PrefillIndex, PrefillShape


@dataclass(frozen=True)
class PortablePrefill:
    """One layer's prefill in one step."""

    config: KernelConfig
    cache: KVCache
    shape: PrefillShape
    index: PrefillIndex[Tensor]
    masks: PrefillMasks

    def run(self, query: Tensor, with_lse: bool) -> Attended:
        """The query is [shape.tokens, heads, head_size]."""
        shape = self.shape
        layout = self.cache.layout
        dtype = query.dtype
        query, scale = dense.prepare_query(self.config, self.cache, query)
        query = query.reshape(shape.rows, shape.queries, layout.num_kv_heads, -1, layout.head_size)
        query = query.transpose(1, 2)

        lse = None
        if self.masks.tiles:
            tiles = [self._attend_tile(query, scale, tile, dtype) for tile in self.masks.tiles]
            output = joined([tile.output for tile in tiles], dim=1)
            if with_lse:
                row_max = joined([tile.row_max for tile in tiles], dim=2)
                row_sum = joined([tile.row_sum for tile in tiles], dim=2)
                lse = self.config.scoring.log_sum_exp(row_max, row_sum)
        else:
            keys, values = self._gather(0, shape.queries)
            output = fused_sdpa.causal(query, keys, values, scale, self.config.arithmetic)
            output = self._as_output(output, dtype)
        return Attended(output.reshape(shape.tokens, -1, layout.value_size), lse)

    def _attend_tile(self, query: Tensor, scale: float, tile: Tile, dtype: torch.dtype) -> Partial:
        """Attend to all that the tile sees. The result's output has been through `_as_output`."""
        query = query[:, :, tile.start : tile.stop]
        if self.config.uses_fused_sdpa:
            query = fused_sdpa.in_sdpa_layout(query)
        merged = self._attend_piece(query, scale, tile, tile.pieces[0])
        for piece in tile.pieces[1:]:
            earlier = self._attend_piece(query, scale, tile, piece)
            if self.shape.packed:
                earlier = dense.without_unseen(earlier)
            merged = merge(merged, earlier)
            del earlier

        row_max, row_sum, output = merged
        del merged  # Its output can then be freed as soon as the sinks have scaled it.
        scoring = self.config.scoring
        if scoring.sinks is not None:
            output = output * (row_sum / (row_sum + scoring.sink_weights(row_max)))
        return Partial(row_max, row_sum, self._as_output(output, dtype))

    def _attend_piece(self, query: Tensor, scale: float, tile: Tile, piece: Piece) -> Partial:
        keys, values = self._gather(piece.start, piece.stop)
        mask = None if piece.mask is None else self.masks.masks[piece.mask]
        context = self.shape.context
        if self.config.uses_cpu_flash(self.shape):
            is_diagonal = piece.start == context + tile.start
            return cpu_flash.attend(query, keys, values, mask, is_diagonal, scale)
        distances = None
        if self.config.scoring.slopes is not None:
            distances = distances_of(context, tile, piece, query.device).float()
        return dense.attend(self.config, query, keys, values, scale, mask, distances)

    def _gather(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Copy these columns of every row's K and V, as [rows, kv_heads, keys, head_size]."""
        slots = self.index.slots[:, start:stop].flatten()
        copies = [stored.index_select(0, slots) for stored in self.cache.stored]
        return dense.keys_and_values(copies, self.shape.rows, self.cache.layout)

    def _as_output(self, output: Tensor, dtype: torch.dtype) -> Tensor:
        """Apply the scale of V, and return [rows, queries, kv_heads, group, value_size]."""
        if not is_one(self.cache.value_scale):
            output = output * self.cache.value_scale
        return output.to(dtype).transpose(1, 2)
