"""Prefill over paged context as static-shape tensor operations, one tile of queries at a time.

Tensors are [rows, kv_heads, queries, group, keys or head_size].
"""

from functools import reduce

from torch import Tensor

from hpu_attn.attention.cache.fp8 import is_one
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels import cpu_flash, dense, fused_sdpa
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.prefill_masks import (
    Piece,
    PrefillMasks,
    Tile,
    distances_of,
    uses_cpu_flash,
    uses_fused_sdpa,
)
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.kernels.softmax import Attended, Partial, joined, merge
from hpu_attn.attention.planning.prefill import PrefillIndex, PrefillShape


def prefill(
    query: Tensor,
    cache: KVCache,
    shape: PrefillShape,
    index: PrefillIndex,
    masks: PrefillMasks,
    scoring: Scoring,
    arithmetic: Arithmetic,
    with_lse: bool,
) -> Attended:
    """The query is [shape.tokens, heads, head_size]."""
    layout, dtype = cache.layout, query.dtype
    query, scale = dense.as_factor(query, cache, scoring, arithmetic)
    query = query.reshape(shape.rows, shape.queries, layout.num_kv_heads, -1, layout.head_size)
    query = query.transpose(1, 2)

    def fetch(start: int, stop: int) -> tuple[Tensor, Tensor]:
        """K and V as [rows, kv_heads, keys, head_size]."""
        slots = index.slots[:, start:stop].flatten()
        return dense.factors([x.index_select(0, slots) for x in cache.stored], shape.rows, layout)

    def attend(queries: Tensor, tile: Tile, piece: Piece) -> Partial:
        keys, values = fetch(piece.start, piece.stop)
        mask = None if piece.mask is None else masks.masks[piece.mask]
        if uses_cpu_flash(shape, layout, scoring, arithmetic):
            causal = piece.start == shape.context + tile.start
            return cpu_flash.attend(queries, keys, values, mask, causal, scale)
        distances = None
        if scoring.slopes is not None:
            distances = distances_of(shape.context, tile, piece, query.device).float()
        return dense.attend(
            queries, keys, values, mask, distances, scale, layout, scoring, arithmetic
        )

    def finish(tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
        queries = query[:, :, tile.start : tile.stop]
        if uses_fused_sdpa(layout, scoring, arithmetic):
            queries = fused_sdpa.laid_out(queries)
        pieces = (attend(queries, tile, piece) for piece in tile.pieces)
        row_max, row_sum, output = reduce(merge, pieces)
        if scoring.sinks is not None:
            output = output * (row_sum / (row_sum + scoring.sink_weights(row_max)))
        return row_max, row_sum, as_output(output)

    def as_output(output: Tensor) -> Tensor:
        scaled = output if is_one(cache.value_scale) else output * cache.value_scale
        return scaled.to(dtype).transpose(1, 2)

    lse = None
    if masks.tiles:
        tiles = [finish(tile) for tile in masks.tiles]
        output = joined([tile[2] for tile in tiles], 1)
        if with_lse:
            lse = scoring.log_sum_exp(*(joined([tile[i] for tile in tiles], 2) for i in (0, 1)))
    else:
        keys, values = fetch(0, shape.queries)
        output = as_output(fused_sdpa.causal(query, keys, values, scale, arithmetic))
    return Attended(output.reshape(shape.tokens, -1, layout.value_size), lse)
