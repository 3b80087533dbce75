"""A decode's shared blocks: each is read once, in one product with all the queries of the pass."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels import dense
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.prefill_masks import as_mask, keys_in_a_piece, uses_fused_sdpa
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.kernels.softmax import NO_MAXIMUM, Partial, merge
from hpu_attn.attention.planning.decode import DecodeShape, SharedIndex


class SharedPiece(NamedTuple):
    """A run of the shared blocks, and what all layers of a step derive from its index alike."""

    start: int
    stop: int
    mask: Tensor  # [1, 1, tokens, 1, keys]
    distances: Tensor | None  # the same shape, for ALiBi


def shared_pieces(
    index: SharedIndex,
    windows: Tensor | None,
    layout: CacheLayout,
    heads: int,
    dtype: torch.dtype,
    scoring: Scoring,
    arithmetic: Arithmetic,
) -> tuple[SharedPiece, ...]:
    (tokens, blocks), size = index.query_offsets.shape, layout.block_size
    step = max(1, keys_in_a_piece(1, tokens, layout, heads, scoring, arithmetic) // size)
    slots, pieces = torch.arange(size, device=index.blocks.device), []
    windows = None if windows is None else windows.view(1, 1, -1, 1, 1)
    by_fused_sdpa = uses_fused_sdpa(layout, scoring, arithmetic)
    for start in range(0, blocks, step):
        offsets = index.query_offsets[:, start : start + step, None]
        distances = (offsets - slots).view(1, 1, tokens, 1, -1)
        mask = as_mask(scoring.hidden(distances, windows), dtype, by_fused_sdpa)
        for_alibi = None if scoring.slopes is None else distances.float()
        pieces.append(SharedPiece(start, start + step, mask, for_alibi))
    return tuple(pieces)


def attend_shared(
    query: Tensor,
    cache: KVCache,
    shape: DecodeShape,
    index: SharedIndex,
    pieces: tuple[SharedPiece, ...],
    scoring: Scoring,
    arithmetic: Arithmetic,
) -> Partial:
    """From [tokens, heads, head_size] to [rows, kv_heads, queries, group, 1 or value_size]."""
    layout = cache.layout
    query, scale = dense.as_factor(query, cache, scoring, arithmetic)
    query = query.reshape(1, shape.tokens, layout.num_kv_heads, -1, layout.head_size)

    def attend(piece: SharedPiece) -> Partial:
        ids = index.blocks[piece.start : piece.stop]
        by_block = (x.unflatten(0, (-1, layout.block_size)) for x in cache.stored)
        keys, values = dense.factors([x.index_select(0, ids) for x in by_block], 1, layout)
        row_max, row_sum, output = dense.attend(
            query.transpose(1, 2),
            keys,
            values,
            piece.mask,
            piece.distances,
            scale,
            layout,
            scoring,
            arithmetic,
        )
        # A query that sees none of these keys has averaged others' values, which may overflow.
        blind = row_max < NO_MAXIMUM
        return Partial(row_max, row_sum.masked_fill(blind, 1), output.masked_fill(blind, 0))

    merged = reduce(merge, [attend(piece) for piece in pieces])
    by_row = [x[0].unflatten(1, (shape.rows, shape.queries)).transpose(0, 1) for x in merged]
    return Partial(by_row[0], by_row[1], by_row[2])
