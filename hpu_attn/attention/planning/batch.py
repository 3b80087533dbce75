"""A step's sequences with their block tables, and the array arithmetic that planning shares.

Planning never loops over sequences. It keeps lists of different lengths end to end in one array,
as the CSR format does, and works on all of them at once.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import NamedTuple  # That of Python 3.10 cannot be generic.

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
# What an index is made of: `Ints` as it is planned on the host, and `Tensor` once it is uploaded.
Array = TypeVar("Array")
_Count = TypeVar("_Count", int, Ints)


class PaddingIndex(NamedTuple, Generic[Array]):
    """Maps a step's tokens to those of its parts, which are padded or in another order."""

    pad: Array  # for each token of the parts, its index in the step
    unpad: Array  # for each token of the step, its index among the parts' tokens


def ceil_div(count: _Count, size: int) -> _Count:
    return (count + (size - 1)) // size


def starts_of(counts: Ints) -> Ints:
    """Return where each list begins, when lists of these lengths lie end to end."""
    return counts.cumsum() - counts


def first_visible(positions: Ints, window: int | None) -> Ints:
    """Return the earliest position that a query at each of `positions` sees."""
    if not window:
        return np.zeros_like(positions)
    return np.maximum(positions - (window - 1), 0)


def blocks_in_window(window: int, queries: _Count, block_size: int) -> _Count:
    """Return the most blocks that so many consecutive queries see through a sliding window."""
    return ceil_div(window + queries - 2, block_size) + 1


def ranges(starts: Ints, counts: Ints, step: int = 1) -> Ints:
    """Concatenate `counts[i]` numbers from each `starts[i]`, which lie `step` apart.

    For example, the starts [10, 20] and the counts [2, 3] give [10, 11, 20, 21, 22].
    """
    numbers = (starts - starts_of(counts) * step).repeat(counts)
    numbers += np.arange(0, len(numbers) * step, step)
    return numbers


@dataclass(frozen=True)
class Batch:
    """A step's sequences, as the layers that have one block table and one window see them.

    Column `c` of sequence `i`'s block table is `blocks[table_starts[i] + c]`. Blocks that have left
    the window are not held, so a table may start before its first block that is.
    """

    blocks: Ints  # the block ids that each sequence's queries see, end to end
    table_starts: Ints
    seq_lens: Ints  # the queries included
    query_lens: Ints
    block_size: int
    window: int | None = None
    # By how much each sequence may turn out to be shorter, when the device takes rejected drafts
    # off its positions. A window may then begin so much earlier.
    most_lags: Ints | None = None
    num_drafts: Ints | None = None  # among each sequence's queries

    @classmethod
    def compact(cls, seq_lens: Ints, query_lens: Ints, block_size: int) -> "Batch":
        """Make a batch whose sequences share nothing, and fill a cache from its first block."""
        block_counts = ceil_div(seq_lens, block_size)
        blocks = np.arange(block_counts.sum())
        return cls(blocks, starts_of(block_counts), seq_lens, query_lens, block_size)

    @cached_property
    def token_starts(self) -> Ints:
        """The index of each sequence's first query among the step's tokens."""
        return starts_of(self.query_lens)

    @property
    def context_lens(self) -> Ints:
        """How many of each sequence's tokens were computed before this step."""
        return self.seq_lens - self.query_lens

    def select(self, which: Mask) -> "Batch":
        """Give some of the sequences, without what is known of their drafts."""
        return replace(
            self,
            table_starts=self.table_starts[which],
            seq_lens=self.seq_lens[which],
            query_lens=self.query_lens[which],
            most_lags=None,
            num_drafts=None,
        )

    def slots(self, sequences: Ints, positions: Ints) -> Ints:
        """Return the cache slots of these positions. The two arrays broadcast."""
        columns, offsets = np.divmod(positions, self.block_size)
        return self.blocks[self.table_starts[sequences] + columns] * self.block_size + offsets

    def positions_and_slots(self) -> tuple[Ints, Ints]:
        """Return each query's position in its sequence, and the slot mapping."""
        positions = ranges(self.context_lens, self.query_lens)
        sequences = np.arange(len(self.seq_lens)).repeat(self.query_lens)
        return positions, self.slots(sequences, positions)

    def earlier_slots(self, most_lag: int) -> Ints:
        """Return [queries, most_lag]: each query's slot if its sequence lags by 1, 2 and so on."""
        positions = ranges(self.context_lens, self.query_lens)
        sequences = np.arange(len(self.seq_lens)).repeat(self.query_lens)[:, None]
        assert self.most_lags is not None
        lags = np.minimum(np.arange(1, most_lag + 1), self.most_lags[sequences])
        return self.slots(sequences, positions[:, None] - lags)

    def first_tokens(self, chunks: "Chunks") -> Ints:
        """Return the index of each chunk's first query among the step's tokens."""
        return (self.token_starts - self.context_lens)[chunks.sequences] + chunks.starts

    def token_indices(self, chunks: "Chunks", rows: int, queries: int) -> Ints:
        """Lay each chunk in a row of `queries`, and return each query's index in the step.

        The result is [rows * queries], and has -1 for padding.
        """
        first_tokens = self.first_tokens(chunks)
        columns = np.arange(queries)
        is_real = columns < chunks.lengths[:, None]
        indices = np.full((rows, queries), -1)
        indices[: len(first_tokens)] = np.where(is_real, first_tokens[:, None] + columns, -1)
        return indices.ravel()


class Chunks(NamedTuple):
    """Runs of queries. Each holds the positions from `starts` up to `stops` of one sequence."""

    sequences: Ints  # indices into a `Batch`
    starts: Ints
    stops: Ints

    @classmethod
    def of(cls, batch: Batch, sequences: Ints) -> "Chunks":
        """Make one chunk of all the queries of each of `sequences`."""
        return cls(sequences, batch.context_lens[sequences], batch.seq_lens[sequences])

    @property
    def lengths(self) -> Ints:
        return self.stops - self.starts

    def select(self, which: slice | Ints | Mask | list[int]) -> "Chunks":
        return Chunks(self.sequences[which], self.starts[which], self.stops[which])

    def cut(self, max_length: int) -> "Chunks":
        """Return the same queries in chunks of at most `max_length`."""
        if self.lengths.max() <= max_length:
            return self
        num_pieces = ceil_div(self.lengths, max_length)
        starts = ranges(self.starts, num_pieces, max_length)
        stops = np.minimum(starts + max_length, self.stops.repeat(num_pieces))
        return Chunks(self.sequences.repeat(num_pieces), starts, stops)

    def first_keys(self, batch: Batch) -> Ints:
        """Return the earliest position that any query of each chunk sees."""
        if batch.window and batch.most_lags is not None:
            return first_visible(self.starts - batch.most_lags[self.sequences], batch.window)
        return first_visible(self.starts, batch.window)

    def first_columns(self, batch: Batch) -> Ints:
        """Return the first column of its block table that each chunk reads."""
        return self.first_keys(batch) // batch.block_size

    def context_lens(self, batch: Batch) -> Ints:
        """Return how many keys each chunk sees before its first query."""
        return self.starts - self.first_keys(batch)

    def block_counts(self, batch: Batch) -> Ints:
        """Return how many blocks each chunk reads."""
        return ceil_div(self.stops, batch.block_size) - self.first_columns(batch)

    def blocks(self, batch: Batch) -> Ints:
        """Return the block ids that each chunk reads, end to end."""
        starts = batch.table_starts[self.sequences] + self.first_columns(batch)
        counts = self.block_counts(batch)
        if np.array_equal(starts, starts_of(counts)):  # They lie end to end already.
            return batch.blocks[: counts.sum()]
        return batch.blocks[ranges(starts, counts)]
