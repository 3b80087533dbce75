"""A decode plan: a flat list of blocks, each with the row of queries that reads it.

A row is one query, or a few consecutive queries of one sequence, which then share each read of a
block. An entry is one block as one row reads it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hpu_attn.planning.batch import Batch, Chunks, Ints, ranges, starts_of


class DecodeIndex(NamedTuple):
    """The integers that steer a decode, as arrays on the host or as tensors on the device.

    The sliced entries come first, and entry i among them is block i. A hole or a padding entry
    belongs to row 0, which sees none of its slots.
    """

    gathered_blocks: Any  # [gathered]
    rows: Any  # [entries]
    # [entries, queries]: the query's position less that of the block's first slot; -1 for padding.
    query_offsets: Any


@dataclass(frozen=True, order=True)
class DecodeShape:
    """All that decides a decode's tensor shapes, and so which graph runs it."""

    rows: int
    sliced: int  # blocks read in place, as cache[:sliced]
    gathered: int  # blocks read by id
    queries: int = 1  # in each row

    @property
    def tokens(self) -> int:
        return self.rows * self.queries

    @property
    def blocks(self) -> int:
        return self.sliced + self.gathered

    @property
    def path(self) -> str:
        return "contiguous" if self.sliced else "gather"

    def idle_index(self) -> DecodeIndex:
        """An index in which everything is padding."""
        return DecodeIndex(
            np.zeros(self.gathered, np.int64),
            np.zeros(self.blocks, np.int64),
            np.full((self.blocks, self.queries), -1),
        )

    def __str__(self) -> str:
        tokens = self.rows if self.queries == 1 else f"{self.rows} x {self.queries}"
        blocks = f"{self.sliced} sliced and {self.gathered} gathered blocks"
        return f"decode of {tokens} tokens over {blocks}"


@dataclass(frozen=True)
class DecodePlan:
    shape: DecodeShape
    index: DecodeIndex
    token_indices: Ints  # [shape.tokens]: each query's index in the step; -1 for padding
    blocks_in_use: int  # what it would read without padding or holes

    def one_token_later(self, rows: Ints, blocks: Ints) -> "DecodePlan | None":
        """The same shape's next plan, in which `rows` begin the unshared `blocks`, if they fit."""
        shape, (gathered, owners, offsets) = self.shape, self.index
        offsets = offsets + (offsets >= 0)
        if len(rows):
            entries, outside = blocks.copy(), (blocks >= shape.sliced).nonzero()[0]
            if len(outside):
                first = np.count_nonzero(offsets[shape.sliced :] >= 0)
                if first + len(outside) > shape.gathered:
                    return None
                gathered, lane = gathered.copy(), np.arange(first, first + len(outside))
                gathered[lane], entries[outside] = blocks[outside], shape.sliced + lane
            owners = owners.copy()
            owners[entries], offsets[entries] = rows, 0
        index = DecodeIndex(gathered, owners, offsets)
        return DecodePlan(shape, index, self.token_indices, self.blocks_in_use + len(rows))


class Entries:
    """The entries of some rows, in the rows' order, before a path is chosen."""

    def __init__(self, batch: Batch, rows: Chunks, window: int | None) -> None:
        self._batch, self.rows, self._window = batch, rows, window
        self._first_column = rows.first_keys(window) // batch.block_size
        self._counts = rows.block_counts(window, batch.block_size)
        starts = batch.table_starts[rows.sequences] + self._first_column
        if np.array_equal(starts, starts_of(self._counts)):  # They lie end to end already.
            self.blocks = batch.blocks[: self._counts.sum()]
        else:
            self.blocks = batch.blocks[ranges(starts, self._counts)]

    def __len__(self) -> int:
        """The number of rows."""
        return len(self._counts)

    def take(self, start: int, stop: int) -> "Entries":
        return Entries(self._batch, self.rows.select(slice(start, stop)), self._window)

    @cached_property
    def _owner(self) -> Ints:
        """For each block id up to the highest in use, one entry that reads it, or -1."""
        owner = np.full(self.blocks.max() + 1, -1)
        owner[self.blocks] = np.arange(len(self.blocks))
        return owner

    @property
    def span(self) -> int:
        """The length of the slice that holds every block in use."""
        return len(self._owner)

    @cached_property
    def is_shared(self) -> bool:
        return self.left_to_gather(self.span) > 0

    def left_to_gather(self, sliced: int) -> int:
        in_slice = int(np.count_nonzero(self._owner[:sliced] >= 0)) if sliced else 0
        return len(self.blocks) - in_slice

    def exact_shape(self, contiguous: bool) -> DecodeShape:
        sliced = self.span if contiguous else 0
        return DecodeShape(len(self), sliced, self.left_to_gather(sliced))

    def fits(self, shape: DecodeShape) -> bool:
        large_enough = shape.rows >= len(self) and shape.blocks >= len(self.blocks)
        return large_enough and self.left_to_gather(shape.sliced) <= shape.gathered

    def plan(self, shape: DecodeShape) -> DecodePlan:
        """Give each block of the slice to one of its readers, and gather for all the others."""
        index, size = shape.idle_index(), self._batch.block_size
        rows = np.arange(len(self)).repeat(self._counts)
        offsets = ranges(self.rows.starts - self._first_column * size, self._counts, -size)[:, None]
        if shape.queries > 1:
            column = np.arange(shape.queries)
            offsets = np.where(column < self.rows.lengths[rows, None], offsets + column, -1)
        gathered: Any = slice(None)
        count = self.left_to_gather(shape.sliced)
        if shape.sliced:
            owner = self._owner[: shape.sliced]
            # Owner -1 picks the appended value, which marks a hole.
            index.rows[: len(owner)] = np.append(rows, 0)[owner]
            index.query_offsets[: len(owner)] = np.vstack([offsets, index.query_offsets[0]])[owner]
            left = np.full(len(rows) + 1, count > 0)
            if count:
                left[owner] = False
            gathered = left[:-1].nonzero()[0]
        lane = slice(shape.sliced, shape.sliced + count)
        index.gathered_blocks[:count] = self.blocks[gathered]
        index.rows[lane], index.query_offsets[lane] = rows[gathered], offsets[gathered]
        tokens = self._batch.token_indices(self.rows, shape.rows, shape.queries)
        return DecodePlan(shape, index, tokens, len(rows))
