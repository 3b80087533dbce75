"""Lists the blocks that a decode reads, and writes them into the index of a given shape."""

from copy import copy
from functools import cached_property

import numpy as np

from hpu_attn.attention.planning.batch import Batch, Chunks, Ints, Mask, ranges
from hpu_attn.attention.planning.decode import DecodeIndex, DecodePlan, DecodeShape


class Entries:
    """The reads of a decode before its path is chosen: one entry for each block of each row.

    If row 0 has the block table [7, 2] and row 1 has [7, 5], then `blocks` is [7, 2, 7, 5]. The
    gather path copies those four by id. The contiguous path reads `cache[:8]` in place, and gives
    each block of that slice to one entry, its owner. So it gathers only the other entry of block 7.
    On either path block 7 can instead be shared, and is then read once for both rows.
    """

    def __init__(self, batch: Batch, rows: Chunks, queries: int = 1) -> None:
        """No row may have more than `queries` queries."""
        self.rows = rows
        self.queries = queries
        self.blocks = rows.blocks(batch)  # each entry's block id
        self.num_shared = 0
        self._batch = batch
        self._entries_per_row = rows.block_counts(batch)
        self._shared_numbers: Ints | None = None  # See `with_shared`.
        self._unshared_blocks = self.blocks
        self._known_owners: Ints | None = None
        self._by_num_shared: dict[int, Entries] = {}

    @property
    def num_rows(self) -> int:
        return len(self._entries_per_row)

    def take(self, start: int, stop: int) -> "Entries":
        """Return the entries of the rows from `start` up to `stop`."""
        return Entries(self._batch, self.rows.select(slice(start, stop)), self.queries)

    @cached_property
    def columns(self) -> Ints:
        """Each entry's column in its block table."""
        return ranges(self.rows.first_columns(self._batch), self._entries_per_row)

    @cached_property
    def readers(self) -> Ints:
        """For each block id, how many rows could share one read of it."""
        return np.bincount(self.blocks[self._is_shareable], minlength=self.blocks.max() + 1)

    @cached_property
    def num_distinct(self) -> int:
        """How many different blocks the rows read."""
        return int(np.count_nonzero(np.bincount(self.blocks)))

    @property
    def repeats_a_block(self) -> bool:
        """Whether two entries read the same block."""
        return self.num_distinct < len(self.blocks)

    @cached_property
    def longest_prefix(self) -> int:
        """How many blocks the prefix with the most readers has."""
        most_read = np.count_nonzero(self.readers == self.readers.max())
        return int(min(most_read, self._entries_per_row.max()))

    def sharing(self, max_blocks: int) -> "Entries":
        """Fill a bucket's shared blocks. It reads them even as padding, so two readers will do."""
        count = min(max_blocks, self._num_worth_sharing)
        if count == 0:
            return self
        if count not in self._by_num_shared:
            self._by_num_shared[count] = self.share_most_read(count, min_readers=2)
        return self._by_num_shared[count]

    def share_most_read(self, max_blocks: int, min_readers: float) -> "Entries":
        """Share the blocks that have the most readers, and at least `min_readers`."""
        candidates = (self.readers >= min_readers).nonzero()[0]
        by_readers = (-self.readers[candidates]).argsort(kind="stable")
        chosen = candidates[by_readers[:max_blocks]]

        # Number them in the order of their last entries, so that each prefix's blocks are adjacent.
        last_entry_by_block = np.zeros_like(self.readers)
        last_entry_by_block[self.blocks] = np.arange(len(self.blocks))
        chosen = chosen[last_entry_by_block[chosen].argsort()]
        number_by_block = np.full_like(self.readers, -1)
        number_by_block[chosen] = np.arange(len(chosen))
        return self.with_shared(np.where(self._is_shareable, number_by_block[self.blocks], -1))

    def with_shared(self, numbers: Ints) -> "Entries":
        """Return a copy in which entry `i` reads shared block `numbers[i]`, unless that is -1.

        Entries with the same number must hold the same keys and values.
        """
        shared = copy(self)
        shared.num_shared = int(numbers.max()) + 1
        shared._shared_numbers = numbers
        shared._unshared_blocks = self.blocks[numbers < 0]
        shared._known_owners = None
        return shared

    def exact_shape(self, contiguous: bool) -> DecodeShape:
        """Return the shape that holds these entries without padding."""
        sliced = len(self._owners) if contiguous else 0
        gathered = self._num_gathered(sliced)
        return DecodeShape(self.num_rows, sliced, gathered, self.queries, self.num_shared)

    def fits(self, shape: DecodeShape) -> bool:
        """Whether `shape` has room for the rows, and for the entries that are not shared."""
        if shape.rows < self.num_rows or shape.entries < len(self._unshared_blocks):
            return False
        return self._num_gathered(shape.sliced) <= shape.gathered

    def plan(self, shape: DecodeShape) -> DecodePlan:
        """Write the entries into an index of `shape`, which they must fit."""
        index = shape.idle_index()
        entry_rows = np.arange(self.num_rows).repeat(self._entries_per_row)
        offsets = self._query_offsets(entry_rows, shape.queries)
        blocks_in_use = len(entry_rows)
        if shape.queries > 1:
            blocks_in_use = int(np.count_nonzero(offsets >= 0))

        if self._shared_numbers is not None and index.shared is not None:
            is_shared = self._shared_numbers >= 0
            numbers = self._shared_numbers[is_shared]
            index.shared.blocks[numbers] = self.blocks[is_shared]
            offsets_by_row = index.shared.query_offsets.reshape(shape.rows, shape.queries, -1)
            offsets_by_row[entry_rows[is_shared], :, numbers] = offsets[is_shared]
            entry_rows = entry_rows[~is_shared]
            offsets = offsets[~is_shared]
        self._write_unshared(index, shape, entry_rows, offsets)

        return DecodePlan(
            shape=shape,
            index=index,
            token_indices=self._batch.token_indices(self.rows, shape.rows, shape.queries),
            blocks_in_use=blocks_in_use,
            rows=self.rows,
            blocks_shared=self.num_shared,
        )

    @cached_property
    def _num_worth_sharing(self) -> int:
        return int(np.count_nonzero(self.readers > 1))

    @cached_property
    def _is_shareable(self) -> Mask:
        """Marks the entries that could read their block as a shared one.

        A shared block has one position for all its readers, but an id may stand in several columns.
        One of those is picked, and the entries in the others are never shared.
        """
        column_by_block = np.zeros(self.blocks.max() + 1, np.int64)
        column_by_block[self.blocks] = self.columns
        return column_by_block[self.blocks] == self.columns

    @property
    def _owners(self) -> Ints:
        """For each block id up to the highest in use, one unshared entry that reads it, or -1."""
        if self._known_owners is None:
            blocks = self._unshared_blocks
            self._known_owners = np.full(blocks.max(initial=0) + 1, -1)
            self._known_owners[blocks] = np.arange(len(blocks))
        return self._known_owners

    def _num_gathered(self, sliced: int) -> int:
        """Count the unshared entries that own no block of `cache[:sliced]`."""
        if sliced == 0:
            return len(self._unshared_blocks)
        return len(self._unshared_blocks) - int(np.count_nonzero(self._owners[:sliced] >= 0))

    def _query_offsets(self, entry_rows: Ints, queries: int) -> Ints:
        """Return [entries, queries]: each query's position less that of the block's first slot."""
        block_size = self._batch.block_size
        in_first_block = self.rows.starts - self.rows.first_columns(self._batch) * block_size
        of_first_query = ranges(in_first_block, self._entries_per_row, -block_size)[:, None]
        if queries == 1:
            return of_first_query
        columns = np.arange(queries)
        is_real = columns < self.rows.lengths[entry_rows, None]
        return np.where(is_real, of_first_query + columns, -1)

    def _write_unshared(
        self, index: DecodeIndex[Ints], shape: DecodeShape, entry_rows: Ints, offsets: Ints
    ) -> None:
        """Give each block of the slice to its owner, and gather for all the other entries."""
        num_gathered = self._num_gathered(shape.sliced)
        to_gather: slice | Ints = slice(None)
        if shape.sliced:
            # A hole has the owner -1. Each array here gets one more element for that to select.
            owners = self._owners[: shape.sliced]
            padding_offsets = index.query_offsets[0]
            index.rows[: len(owners)] = np.append(entry_rows, 0)[owners]
            index.query_offsets[: len(owners)] = np.vstack([offsets, padding_offsets])[owners]
            if num_gathered == 0:
                return
            owns_nothing = np.ones(len(entry_rows) + 1, bool)
            owns_nothing[owners] = False
            to_gather = owns_nothing[:-1].nonzero()[0]

        after_slice = slice(shape.sliced, shape.sliced + num_gathered)
        index.gathered_blocks[:num_gathered] = self._unshared_blocks[to_gather]
        index.rows[after_slice] = entry_rows[to_gather]
        index.query_offsets[after_slice] = offsets[to_gather]
