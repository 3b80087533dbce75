"""Cuts a prefill into tiles of queries and pieces of keys, and builds their masks once per step.

A tile meets its own keys under a triangle, and the keys before those in pieces that mostly need no
more than one row of mask. So no mask grows with both the queries and the context.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.kernels.softmax import HIDDEN
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.prefill import PrefillIndex, PrefillShape

_ALIGNMENT = 128  # A window's first piece starts at a multiple of this, for the matrix engine.
_LONGEST_PIECE = 32768
_SHORTEST_PIECE = 32
# In one call, more than 2**28 pairs of a query and a key have tripped a Gaudi 2's watchdog.
_LONGEST_CAUSAL_CALL = 16384


class Piece(NamedTuple):
    start: int  # among a row's keys
    stop: int
    mask: int | None  # its index in `PrefillMasks.masks`; None if it hides nothing


class Tile(NamedTuple):
    start: int  # among a row's queries
    stop: int
    pieces: tuple[Piece, ...]


class PrefillMasks(NamedTuple):
    tiles: tuple[Tile, ...]  # none where FusedSDPA's causal mode does it all
    masks: tuple[Tensor, ...]  # [rows or 1, 1, queries or 1, 1, keys]


def uses_fused_sdpa(layout: CacheLayout, scoring: Scoring, arithmetic: Arithmetic) -> bool:
    return arithmetic.hpu_ops is not None and _is_plain_attention(layout, scoring)


def uses_cpu_flash(
    shape: PrefillShape, layout: CacheLayout, scoring: Scoring, arithmetic: Arithmetic
) -> bool:
    """A window's edge is left to plain operators, which hide a bad key by selection."""
    sees_all = not scoring.chunked and (scoring.window or math.inf) >= shape.context + shape.queries
    return arithmetic.has_cpu_flash and sees_all and _is_plain_attention(layout, scoring)


def _is_plain_attention(layout: CacheLayout, scoring: Scoring) -> bool:
    """Whether the logits are just scaled products, and the values as wide as the keys."""
    return scoring.slopes is None and scoring.softcap is None and layout.kv_lora_rank is None


def sdpa_dtype(dtype: torch.dtype) -> torch.dtype:
    """float16 is widened, since it has no room for a hidden logit."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def as_mask(hidden: Tensor, dtype: torch.dtype, added: bool) -> Tensor:
    """True for a hidden key or, where an SDPA takes the mask, what is added to its logit."""
    return hidden.to(sdpa_dtype(dtype)) * HIDDEN if added else hidden


def is_one_causal_call(
    shape: PrefillShape, layout: CacheLayout, scoring: Scoring, arithmetic: Arithmetic
) -> bool:
    """Whether FusedSDPA's causal mode can do it all, which gives no log-sum-exp.

    Pieces computed in that mode are reported to merge wrongly, so it serves only whole prompts.
    """
    longest = min(scoring.window or math.inf, _LONGEST_CAUSAL_CALL)
    whole = not shape.context and shape.queries <= longest
    return whole and scoring.sinks is None and uses_fused_sdpa(layout, scoring, arithmetic)


def distances_of(context: int, tile: Tile, piece: Piece, device: torch.device) -> Tensor:
    """[1, 1, queries, 1, keys]: each query's position less each key's."""
    queries = torch.arange(context + tile.start, context + tile.stop, device=device)
    return queries.view(1, 1, -1, 1, 1) - torch.arange(piece.start, piece.stop, device=device)


def prefill_masks(
    shape: PrefillShape,
    index: PrefillIndex,
    windows: Tensor | None,
    layout: CacheLayout,
    heads: int,
    dtype: torch.dtype,
    scoring: Scoring,
    arithmetic: Arithmetic,
) -> PrefillMasks:
    context, device, window = shape.context, index.slots.device, scoring.window or math.inf
    tile_size, by_fused_sdpa = shape.query_tile, uses_fused_sdpa(layout, scoring, arithmetic)
    if by_flash := uses_cpu_flash(shape, layout, scoring, arithmetic):
        tile_size, piece_size = _flash_sizes(shape, layout, heads, arithmetic)
    else:
        if not by_fused_sdpa:
            square = math.isqrt(arithmetic.tile_elements // shape.rows // (2 * heads))
            tile_size = min(tile_size, max(_SHORTEST_PIECE, square))
        piece_size = keys_in_a_piece(shape.rows, tile_size, layout, heads, scoring, arithmetic)
    masks: list[Tensor] = []
    numbers: dict[tuple[int, ...], int] = {}

    def piece_of(tile: Tile, start: int, stop: int) -> Piece:
        piece, first, last = Piece(start, stop, None), context + tile.start, context + tile.stop - 1
        banded, padded = stop - 1 > first or last - start >= window, start < context
        own = None
        if windows is not None:
            banded, own = True, windows.view(shape.rows, 1, -1, 1, 1)[:, :, tile.start : tile.stop]
        if not (padded if by_flash else banded or padded):  # Flash has a causal mode.
            return piece
        band = (first - start, last - first) if banded else (0, -1)
        key = (start if padded or own is not None else -1, stop - start, *band)
        if key not in numbers:
            hidden = (
                scoring.hidden(distances_of(context, tile, piece, device), own) if banded else None
            )
            if padded:
                columns = torch.arange(start, stop, device=device)
                padding = columns < index.first_keys.view(-1, 1, 1, 1, 1)
                hidden = padding if hidden is None else hidden | padding
            assert hidden is not None
            if by_fused_sdpa:  # It is not known to broadcast a mask over the rows.
                hidden = hidden.expand(shape.rows, -1, -1, -1, -1)
            numbers[key] = len(masks)
            masks.append(as_mask(hidden, dtype, by_fused_sdpa or by_flash))
        return Piece(start, stop, numbers[key])

    tiles = []
    for start in range(0, shape.queries, tile_size):
        tile, own = Tile(start, min(start + tile_size, shape.queries), ()), context + start
        lowest = int(max(0, own - window + 1)) // _ALIGNMENT * _ALIGNMENT
        # The window's edge gets a piece of its own, since only that needs a mask for each query.
        clear = ceil_div(int(max(0, context + tile.stop - window)), _ALIGNMENT) * _ALIGNMENT
        clear = clear if lowest < clear < own - tile_size else lowest
        edges = [*range(lowest, clear, piece_size), *range(clear, own, piece_size)]
        edges += [own, context + tile.stop]
        # Its own keys come first, so that every sum holds a visible key from the start.
        pieces = [piece_of(tile, edges[i - 1], edges[i]) for i in range(len(edges) - 1, 0, -1)]
        tiles.append(Tile(tile.start, tile.stop, tuple(pieces)))
    return PrefillMasks(tuple(tiles), tuple(masks))


def _flash_sizes(
    shape: PrefillShape, layout: CacheLayout, heads: int, arithmetic: Arithmetic
) -> tuple[int, int]:
    """The queries in a tile and the keys in a piece. Only their float32 copies take memory."""
    vectors = arithmetic.tile_elements // (shape.rows * layout.head_size)
    # A whole prompt has few pieces to each tile, so larger tiles spare most of its merges.
    queries = (1 if shape.context else 4) * vectors // heads
    return max(_SHORTEST_PIECE, queries), max(_SHORTEST_PIECE, vectors // layout.num_kv_heads)


def keys_in_a_piece(
    rows: int,
    queries: int,
    layout: CacheLayout,
    heads: int,
    scoring: Scoring,
    arithmetic: Arithmetic,
) -> int:
    # FusedSDPA holds no logits, but it may expand a mask of one row for all the queries.
    logits = queries * (4 if uses_fused_sdpa(layout, scoring, arithmetic) else 2 * heads)
    each = rows * max(logits, 2 * layout.num_kv_heads * layout.head_size)
    return max(_SHORTEST_PIECE, min(arithmetic.tile_elements // each, _LONGEST_PIECE))
