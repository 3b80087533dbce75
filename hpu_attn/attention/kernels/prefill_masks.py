"""Cuts a prefill into tiles of queries and pieces of keys, and builds their masks once per step.

A tile meets the keys at its queries' positions under a causal triangle. It meets the earlier keys
in pieces that mostly need no more than one row of mask. So no mask grows with both the queries and
the context.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.attention.kernels.config import SHORTEST_PIECE, KernelConfig
from hpu_attn.attention.kernels.softmax import additive_mask
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.prefill import PrefillIndex, PrefillShape

_ALIGNMENT = 128  # A window's first piece starts at a multiple of this, for the matrix engine.


class Piece(NamedTuple):
    """The keys from `start` up to `stop` of every row."""

    start: int
    stop: int
    mask: int | None = None  # its index in `PrefillMasks.masks`; None if it hides nothing


class Tile(NamedTuple):
    """The queries from `start` up to `stop` of every row, and the keys that they meet."""

    start: int
    stop: int
    pieces: tuple[Piece, ...] = ()


class PrefillMasks(NamedTuple):
    tiles: tuple[Tile, ...]  # empty where FusedSDPA's causal mode does it all
    masks: tuple[Tensor, ...]  # [rows or 1, 1, queries or 1, 1, keys]


def prefill_masks(
    config: KernelConfig,
    shape: PrefillShape,
    index: PrefillIndex[Tensor],
    query_windows: Tensor | None,
    dtype: torch.dtype,
) -> PrefillMasks:
    """Build the masks for queries of `dtype`. `query_windows` is from `Scoring.query_windows`."""
    tile_size, piece_size = _tile_and_piece_sizes(config, shape)
    builder = _MaskBuilder(config, shape, index, query_windows, dtype)
    tiles = []
    for start in range(0, shape.queries, tile_size):
        tile = Tile(start, min(start + tile_size, shape.queries))
        pieces = _pieces_of(tile, shape.context, config.window, tile_size, piece_size)
        masked_pieces = [builder.with_mask(tile, piece) for piece in pieces]
        tiles.append(Tile(tile.start, tile.stop, tuple(masked_pieces)))
    return PrefillMasks(tuple(tiles), tuple(builder.masks))


def distances_of(context: int, tile: Tile, piece: Piece, device: torch.device) -> Tensor:
    """Return [1, 1, queries, 1, keys]: each query's position less each key's."""
    queries = torch.arange(context + tile.start, context + tile.stop, device=device)
    keys = torch.arange(piece.start, piece.stop, device=device)
    return queries.view(1, 1, -1, 1, 1) - keys


def _tile_and_piece_sizes(config: KernelConfig, shape: PrefillShape) -> tuple[int, int]:
    """Return the number of queries in a tile, and the number of keys in a piece."""
    elements_per_row = config.arithmetic.tile_elements // shape.rows
    if config.uses_cpu_flash(shape):  # Only its float32 copies of Q, K and V take memory.
        num_vectors = elements_per_row // config.layout.head_size
        # A whole prompt has few pieces to each tile, so larger tiles spare most of its merges.
        enlargement = 1 if shape.context else 4
        tile_size = enlargement * num_vectors // config.num_heads
        piece_size = num_vectors // config.layout.num_kv_heads
        return max(SHORTEST_PIECE, tile_size), max(SHORTEST_PIECE, piece_size)

    tile_size = shape.query_tile
    if not config.uses_fused_sdpa:  # A square of logits must fit in memory.
        side = math.isqrt(elements_per_row // (2 * config.num_heads))
        tile_size = min(tile_size, max(SHORTEST_PIECE, side))
    return tile_size, config.keys_per_piece(shape.rows, tile_size)


def _pieces_of(
    tile: Tile, context: int, window: float, tile_size: int, piece_size: int
) -> list[Piece]:
    """Cut the keys that a tile sees into pieces, from the latest to the earliest.

    In that order every query's sum holds a visible key from the first piece on.
    """
    diagonal_start = context + tile.start
    diagonal_stop = context + tile.stop
    first_key = int(max(0, diagonal_start - window + 1)) // _ALIGNMENT * _ALIGNMENT
    # The window's edge is cut off from the rest, since only that needs a mask for each query.
    edge_stop = ceil_div(int(max(0, diagonal_stop - window)), _ALIGNMENT) * _ALIGNMENT
    if not first_key < edge_stop < diagonal_start - tile_size:
        edge_stop = first_key

    starts = list(range(first_key, edge_stop, piece_size))
    starts.extend(range(edge_stop, diagonal_start, piece_size))
    starts.append(diagonal_start)
    pieces = []
    stop = diagonal_stop
    for start in reversed(starts):
        pieces.append(Piece(start, stop))
        stop = start
    return pieces


class _MaskBuilder:
    """Builds each distinct mask of a prefill once, since many pieces have the same."""

    def __init__(
        self,
        config: KernelConfig,
        shape: PrefillShape,
        index: PrefillIndex[Tensor],
        query_windows: Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        self.masks: list[Tensor] = []
        self._numbers: dict[tuple[int, ...], int] = {}  # by all that decides a mask
        self._config = config
        self._shape = shape
        self._first_keys = index.first_keys
        self._query_windows = query_windows
        self._dtype = dtype
        self._uses_cpu_flash = config.uses_cpu_flash(shape)

    def with_mask(self, tile: Tile, piece: Piece) -> Piece:
        """Return the piece with the number of its mask, if it needs one."""
        first_query = self._shape.context + tile.start
        last_query = self._shape.context + tile.stop - 1
        has_padding = piece.start < self._shape.context
        has_windows = self._query_windows is not None
        crosses_diagonal = piece.stop - 1 > first_query
        crosses_window = last_query - piece.start >= self._config.window
        differs_by_query = crosses_diagonal or crosses_window or has_windows
        # Flash attention has a causal mode, so it needs a mask only for padding.
        needs_mask = has_padding or (differs_by_query and not self._uses_cpu_flash)
        if not needs_mask:
            return piece

        # A mask that only the distances decide is the same wherever its piece lies.
        location = piece.start if has_padding or has_windows else -1
        key: tuple[int, ...] = (location, piece.stop - piece.start)
        if differs_by_query:
            key += (first_query - piece.start, tile.stop - tile.start)
        if key not in self._numbers:
            self._numbers[key] = len(self.masks)
            self.masks.append(self._build(tile, piece, differs_by_query, has_padding))
        return Piece(piece.start, piece.stop, self._numbers[key])

    def _build(self, tile: Tile, piece: Piece, differs_by_query: bool, has_padding: bool) -> Tensor:
        if differs_by_query:
            hidden = self._hidden_by_distance(tile, piece)
            if has_padding:
                hidden = hidden | self._hidden_padding(piece)
        else:
            hidden = self._hidden_padding(piece)

        if self._config.uses_fused_sdpa:  # It is not known to broadcast a mask over the rows.
            hidden = hidden.expand(self._shape.rows, -1, -1, -1, -1)
        if self._config.uses_fused_sdpa or self._uses_cpu_flash:
            return additive_mask(hidden, self._dtype)
        return hidden

    def _hidden_by_distance(self, tile: Tile, piece: Piece) -> Tensor:
        windows = self._query_windows
        if windows is not None:
            windows = windows.view(self._shape.rows, 1, -1, 1, 1)[:, :, tile.start : tile.stop]
        distances = distances_of(self._shape.context, tile, piece, self._first_keys.device)
        return self._config.scoring.hidden(distances, windows)

    def _hidden_padding(self, piece: Piece) -> Tensor:
        columns = torch.arange(piece.start, piece.stop, device=self._first_keys.device)
        return columns < self._first_keys.view(-1, 1, 1, 1, 1)
