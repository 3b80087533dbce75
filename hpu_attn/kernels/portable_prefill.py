"""Prefill over paged context as static-shape tensor operations, one tile of queries at a time.

Tensors are [rows, kv_heads, queries, group, keys or head_size].
"""

from functools import reduce

import torch
from torch import Tensor

from hpu_attn.cache.storage import KVCache
from hpu_attn.kernels import fused_sdpa
from hpu_attn.kernels.arithmetic import Arithmetic
from hpu_attn.kernels.prefill_masks import Piece, PrefillMasks, Tile, distances_of, uses_fused_sdpa
from hpu_attn.kernels.scoring import Scoring
from hpu_attn.kernels.softmax import HIDDEN, Partial, joined, merge
from hpu_attn.planning.prefill import PrefillIndex, PrefillShape


def prefill(
    query: Tensor,
    cache: KVCache,
    shape: PrefillShape,
    index: PrefillIndex,
    masks: PrefillMasks,
    scoring: Scoring,
    arithmetic: Arithmetic,
) -> Tensor:
    """[shape.tokens, heads, head_size] in and out."""
    layout, dtype, scale = cache.layout, query.dtype, scoring.scale * cache.key_scale
    fused = uses_fused_sdpa(scoring, arithmetic)
    if not fused:
        query, scale = arithmetic.as_factor(query, scale)
    query = query.reshape(shape.rows, shape.queries, layout.num_kv_heads, -1, layout.head_size)
    query = query.transpose(1, 2)

    def fetch(start: int, stop: int) -> list[Tensor]:
        """K and V as [rows, kv_heads, keys, head_size]."""
        slots = index.slots[:, start:stop].flatten()
        copies = [stored.index_select(0, slots) for stored in (cache.key, cache.value)]
        return [copy.unflatten(0, (shape.rows, -1)).transpose(1, 2) for copy in copies]

    def attend(tile: Tile, piece: Piece) -> Partial:
        queries, (keys, values) = query[:, :, tile.start : tile.stop], fetch(*piece[:2])
        mask = None if piece.mask is None else masks.masks[piece.mask]
        if fused:
            return fused_sdpa.masked(queries, keys, values, mask, scale, arithmetic)
        distances = None
        if scoring.slopes is not None:
            distances = distances_of(shape.context, tile, piece, query.device).float()
        by_query = (tile.stop - tile.start, -1)
        products = arithmetic.products(queries.flatten(2, 3), keys.mT).unflatten(2, by_query)
        logits = scoring.logits(products, scale, distances)
        if mask is not None:  # Select, not add: a hidden key may give a NaN logit.
            logits = logits.masked_fill_(mask, HIDDEN)
        row_max = logits.amax(-1, keepdim=True)
        weights = arithmetic.as_weights(arithmetic.exp_(logits.sub_(row_max)), dtype)
        row_sum = weights.sum(-1, keepdim=True, dtype=torch.float32)
        # V is not multiplied in FP8 here: a piece is too long for the range of FP8 weights.
        output = arithmetic.weigh(weights.flatten(2, 3), values.to(weights.dtype))
        return Partial(row_max.float(), row_sum, output.unflatten(2, by_query) / row_sum)

    def finish(tile: Tile) -> Tensor:
        row_max, row_sum, output = reduce(merge, (attend(tile, piece) for piece in tile.pieces))
        if scoring.sinks is not None:
            output = output * (row_sum / (row_sum + scoring.sink_weights(row_max)))
        return as_output(output)

    def as_output(output: Tensor) -> Tensor:
        scaled = output if cache.value_scale == 1 else output * cache.value_scale
        return scaled.to(dtype).transpose(1, 2)

    if masks.tiles:
        output = joined([finish(tile) for tile in masks.tiles], 1)
    else:
        keys, values = fetch(0, shape.queries)
        output = as_output(fused_sdpa.causal(query, keys, values, scale, arithmetic))
    return output.reshape(shape.tokens, -1, layout.head_size)
