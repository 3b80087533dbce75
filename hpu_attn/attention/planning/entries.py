"""The blocks that some rows of queries read, and how they go into a decode's shape."""

from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from hpu_attn.attention.planning.batch import Batch, Chunks, Ints, ranges
from hpu_attn.attention.planning.decode import DecodeIndex, DecodePlan, DecodeShape


class Entries:
    """In the rows' order, before a path is chosen."""

    def __init__(self, batch: Batch, rows: Chunks, queries: int = 1) -> None:
        """No row has more than `queries`."""
        self._batch, self.rows, self.queries = batch, rows, queries
        self._counts, self.blocks = rows.block_counts(batch), rows.blocks(batch)
        # For each entry, its block's number among the shared blocks, or -1.
        self._numbers: Ints | None = None
        self._own, self.shared = self.blocks, 0

    @property
    def num_rows(self) -> int:
        """The number of rows."""
        return len(self._counts)

    def take(self, start: int, stop: int) -> "Entries":
        return Entries(self._batch, self.rows.select(slice(start, stop)), self.queries)

    @cached_property
    def columns(self) -> Ints:
        """Each entry's place in its block table."""
        return ranges(self.rows.first_keys(self._batch) // self._batch.block_size, self._counts)

    @cached_property
    def readers(self) -> Ints:
        """For each block id, the rows that could share one read of it."""
        return np.bincount(self.blocks[self._at_usual_column], minlength=self.blocks.max() + 1)

    @cached_property
    def _at_usual_column(self) -> np.ndarray:
        """A table may repeat an id. A shared block stands at one position for all its readers."""
        usual = np.zeros(self.blocks.max() + 1, np.int64)
        usual[self.blocks] = self.columns
        return usual[self.blocks] == self.columns

    def sharing(self, most: int, least_readers: float) -> "Entries":
        """These entries, with up to `most` of the most read blocks taken out as shared ones."""
        ids = (self.readers >= least_readers).nonzero()[0]
        ids = ids[(-self.readers[ids]).argsort(kind="stable")[:most]]
        # In the order of their last readers, so that each prefix's blocks follow one another.
        last, numbers = np.zeros_like(self.readers), np.full_like(self.readers, -1)
        last[self.blocks] = np.arange(len(self.blocks))
        numbers[ids[last[ids].argsort()]] = np.arange(len(ids))
        return self.with_shared(np.where(self._at_usual_column, numbers[self.blocks], -1))

    def with_shared(self, numbers: Ints) -> "Entries":
        """Entries with the same number, other than -1, hold the same keys and values."""
        other = copy(self)
        other.__dict__.pop("_owner", None)
        other._numbers, other._own = numbers, self.blocks[numbers < 0]
        other.shared = int(numbers.max()) + 1
        return other

    @cached_property
    def _owner(self) -> Ints:
        """For each block id up to the highest in use, one unshared entry that reads it, or -1."""
        owner = np.full(self._own.max(initial=0) + 1, -1)
        owner[self._own] = np.arange(len(self._own))
        return owner

    @property
    def repeats_a_block(self) -> bool:
        return self.left_to_gather(len(self._owner)) > 0

    def left_to_gather(self, sliced: int) -> int:
        in_slice = int(np.count_nonzero(self._owner[:sliced] >= 0)) if sliced else 0
        return len(self._own) - in_slice

    def exact_shape(self, contiguous: bool) -> DecodeShape:
        sliced = len(self._owner) if contiguous else 0
        gathered = self.left_to_gather(sliced)
        return DecodeShape(self.num_rows, sliced, gathered, self.queries, self.shared)

    def fits(self, shape: DecodeShape) -> bool:
        large_enough = shape.rows >= self.num_rows and shape.entries >= len(self._own)
        return large_enough and self.left_to_gather(shape.sliced) <= shape.gathered

    def plan(self, shape: DecodeShape) -> DecodePlan:
        """Give each block of the slice to one of its readers, and gather for all the others."""
        index, size = shape.idle_index(), self._batch.block_size
        rows = np.arange(self.num_rows).repeat(self._counts)
        first = self.rows.first_keys(self._batch) // size * size
        offsets = ranges(self.rows.starts - first, self._counts, -size)[:, None]
        in_use = len(rows)
        if shape.queries > 1:
            column = np.arange(shape.queries)
            offsets = np.where(column < self.rows.lengths[rows, None], offsets + column, -1)
            in_use = int(np.count_nonzero(offsets >= 0))
        if self._numbers is not None and index.shared:
            shared, numbers = self._numbers >= 0, self._numbers[self._numbers >= 0]
            index.shared.blocks[numbers] = self.blocks[shared]
            by_row = index.shared.query_offsets.reshape(shape.rows, shape.queries, -1)
            by_row[rows[shared], :, numbers] = offsets[shared]
            rows, offsets = rows[~shared], offsets[~shared]
        self._fill(index, shape, rows, offsets)
        tokens = self._batch.token_indices(self.rows, shape.rows, shape.queries)
        return DecodePlan(shape, index, tokens, in_use, self.rows, self.shared)

    def _fill(self, index: DecodeIndex, shape: DecodeShape, rows: Ints, offsets: Ints) -> None:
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
        index.gathered_blocks[:count] = self._own[gathered]
        index.rows[lane], index.query_offsets[lane] = rows[gathered], offsets[gathered]
