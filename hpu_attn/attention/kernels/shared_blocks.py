"""A decode's shared blocks: each is read once, in one product with all the queries of the pass."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels import dense
from hpu_attn.attention.kernels.config import KernelConfig
from hpu_attn.attention.kernels.softmax import Partial, additive_mask, merge
from hpu_attn.attention.planning.decode import DecodeShape, SharedIndex


class SharedPiece(NamedTuple):
    """The shared blocks from `start` up to `stop`, and which queries see which of their keys."""

    start: int
    stop: int
    mask: Tensor  # [1, 1, tokens, 1, keys]
    distances: Tensor | None  # the same shape, for ALiBi


def shared_pieces(
    config: KernelConfig,
    index: SharedIndex[Tensor],
    query_windows: Tensor | None,
    dtype: torch.dtype,
) -> tuple[SharedPiece, ...]:
    """Cut the shared blocks into pieces that fit in memory, and build each one's mask."""
    num_tokens, num_blocks = index.query_offsets.shape
    block_size = config.layout.block_size
    blocks_per_piece = max(1, config.keys_per_piece(1, num_tokens) // block_size)
    slots = torch.arange(block_size, device=index.blocks.device)
    if query_windows is not None:
        query_windows = query_windows.view(1, 1, -1, 1, 1)

    pieces = []
    for start in range(0, num_blocks, blocks_per_piece):
        stop = start + blocks_per_piece
        offsets = index.query_offsets[:, start:stop, None]
        distances = (offsets - slots).view(1, 1, num_tokens, 1, -1)
        mask = config.scoring.hidden(distances, query_windows)
        if config.uses_fused_sdpa:
            mask = additive_mask(mask, dtype)
        pieces.append(SharedPiece(start, stop, mask, config.scoring.alibi_distances(distances)))
    return tuple(pieces)


def attend_shared(
    config: KernelConfig,
    cache: KVCache,
    query: Tensor,
    shape: DecodeShape,
    blocks: Tensor,
    pieces: tuple[SharedPiece, ...],
) -> Partial:
    """Attend with [tokens, heads, head_size] to the shared `blocks`, as one row of all the queries.

    The results are in the decode's form: [rows, kv_heads, queries, group, 1 or value_size].
    """
    layout = cache.layout
    query, scale = dense.prepare_query(config, cache, query)
    query = query.reshape(1, shape.tokens, layout.num_kv_heads, -1, layout.head_size)
    query = query.transpose(1, 2)

    def attend_piece(piece: SharedPiece) -> Partial:
        ids = blocks[piece.start : piece.stop]
        copies = [cache.by_block(stored).index_select(0, ids) for stored in cache.stored]
        keys, values = dense.keys_and_values(copies, 1, layout)
        result = dense.attend(config, query, keys, values, scale, piece.mask, piece.distances)
        return dense.without_unseen(result)

    def by_row(tensor: Tensor) -> Tensor:
        return tensor[0].unflatten(1, (shape.rows, shape.queries)).transpose(0, 1)

    merged = reduce(merge, [attend_piece(piece) for piece in pieces])
    return Partial(by_row(merged.row_max), by_row(merged.row_sum), by_row(merged.output))
