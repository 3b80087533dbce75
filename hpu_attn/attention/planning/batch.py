"""A step's sequences, flattened to the blocks that they use."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
_Count = TypeVar("_Count", int, Ints)


class PaddingIndex(NamedTuple):
    """How a step's tokens become those of its parts, which are padded or in another order."""

    pad: Any  # for each of the parts' tokens, one of the step's
    unpad: Any  # the reverse


def ceil_div(count: _Count, size: int) -> _Count:
    return (count + (size - 1)) // size


def starts_of(counts: Ints) -> Ints:
    """Where each run begins when runs of `counts` items lie end to end."""
    return counts.cumsum() - counts


def first_visible(positions: Ints, window: int | None) -> Ints:
    """The earliest position that a query at each of `positions` sees."""
    return np.maximum(positions - (window - 1), 0) if window else np.zeros_like(positions)


def blocks_in_window(window: int, queries: int, block_size: int) -> int:
    """The most blocks that so many consecutive queries see."""
    return ceil_div(window + queries - 2, block_size) + 1


def ranges(starts: Ints, counts: Ints, step: int = 1) -> Ints:
    """The concatenation of `counts[i]` numbers from each `starts[i]`, `step` apart."""
    numbers = (starts - starts_of(counts) * step).repeat(counts)
    numbers += np.arange(0, len(numbers) * step, step)
    return numbers


@dataclass(frozen=True)
class Batch:
    """The sequences as the layers of one window see them."""

    blocks: Ints  # those that each sequence's queries see, end to end
    # Where each sequence's table would begin in `blocks`, had none of it left the window.
    table_starts: Ints
    seq_lens: Ints
    query_lens: Ints
    block_size: int
    window: int | None = None

    @classmethod
    def compact(cls, seq_lens: Ints, query_lens: Ints, block_size: int) -> "Batch":
        """Sequences that share nothing, and fill a cache from its first block."""
        counts = ceil_div(seq_lens, block_size)
        return cls(np.arange(counts.sum()), starts_of(counts), seq_lens, query_lens, block_size)

    @cached_property
    def token_starts(self) -> Ints:
        """The index of each sequence's first query among the step's tokens."""
        return starts_of(self.query_lens)

    @property
    def context_lens(self) -> Ints:
        """How many of each sequence's tokens were computed before this step."""
        return self.seq_lens - self.query_lens

    def slots(self, sequences: Ints, positions: Ints) -> Ints:
        """The cache slots of these positions. The two arrays broadcast."""
        column, offset = np.divmod(positions, self.block_size)
        return self.blocks[self.table_starts[sequences] + column] * self.block_size + offset

    def positions_and_slots(self) -> tuple[Ints, Ints]:
        """Each query's position in its sequence, and the slot that holds its key and value."""
        positions = ranges(self.context_lens, self.query_lens)
        sequences = np.arange(len(self.seq_lens)).repeat(self.query_lens)
        return positions, self.slots(sequences, positions)

    def token_indices(self, chunks: "Chunks", rows: int, queries: int) -> Ints:
        """Each query's index in the step, with a chunk to a row of `queries`. Padding is -1."""
        first = (self.token_starts - self.context_lens)[chunks.sequences] + chunks.starts
        indices, column = np.full((rows, queries), -1), np.arange(queries)
        indices[: len(first)] = np.where(
            column < chunks.lengths[:, None], first[:, None] + column, -1
        )
        return indices.ravel()

    def waits_for(self, writers: np.ndarray) -> np.ndarray:
        """Marks the sequences that read a block which another of `writers` fills in this step.

        That happens when requests that share a prefix are admitted together.
        """
        sequences, size = writers.nonzero()[0], self.block_size
        first = self.context_lens[sequences] // size
        counts = ceil_div(self.seq_lens[sequences], size) - first
        written = self.blocks[ranges(self.table_starts[sequences] + first, counts)]
        everyone = np.arange(len(self.seq_lens))
        readers = everyone.repeat(Chunks.of(self, everyone).block_counts(self))
        writer = np.full(self.blocks.max() + 1, len(self.seq_lens))
        np.minimum.at(writer, written, sequences.repeat(counts))
        writer = writer[self.blocks]
        waiting = readers[(writer < len(self.seq_lens)) & (writer != readers)]
        return np.bincount(waiting, minlength=len(self.seq_lens)) > 0


class Chunks(NamedTuple):
    """Runs of queries. Each holds the positions from `starts` up to `stops` of one sequence."""

    sequences: Ints
    starts: Ints
    stops: Ints

    @classmethod
    def of(cls, batch: Batch, sequences: Ints) -> "Chunks":
        """One chunk for all the queries of each of `sequences`."""
        return cls(sequences, batch.context_lens[sequences], batch.seq_lens[sequences])

    @property
    def lengths(self) -> Ints:
        return self.stops - self.starts

    def select(self, which: Any) -> "Chunks":
        return Chunks(self.sequences[which], self.starts[which], self.stops[which])

    def cut(self, most: int) -> "Chunks":
        """The same queries, in chunks of at most `most`."""
        if self.lengths.max() <= most:
            return self
        counts = ceil_div(self.lengths, most)
        starts = ranges(self.starts, counts, most)
        stops = np.minimum(starts + most, self.stops.repeat(counts))
        return Chunks(self.sequences.repeat(counts), starts, stops)

    def first_keys(self, batch: Batch) -> Ints:
        """The earliest position that any query of each chunk sees."""
        return first_visible(self.starts, batch.window)

    def block_counts(self, batch: Batch) -> Ints:
        size = batch.block_size
        return ceil_div(self.stops, size) - self.first_keys(batch) // size

    def blocks(self, batch: Batch) -> Ints:
        """Those that each chunk reads, end to end."""
        starts = batch.table_starts[self.sequences] + self.first_keys(batch) // batch.block_size
        counts = self.block_counts(batch)
        if np.array_equal(starts, starts_of(counts)):  # They lie end to end already.
            return batch.blocks[: counts.sum()]
        return batch.blocks[ranges(starts, counts)]
