"""A step's sequences, checked and flattened to the blocks that they use."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpu_attn.errors import InputError

Ints = NDArray[np.int64]
_Count = TypeVar("_Count", int, Ints)


def ceil_div(count: _Count, size: int) -> _Count:
    return (count + (size - 1)) // size


def starts_of(counts: Ints) -> Ints:
    """Where each run begins when runs of `counts` items lie end to end."""
    return counts.cumsum() - counts


def ranges(starts: Ints, counts: Ints, step: int = 1) -> Ints:
    """The concatenation of `counts[i]` numbers from each `starts[i]`, `step` apart."""
    numbers = (starts - starts_of(counts) * step).repeat(counts)
    numbers += np.arange(0, len(numbers) * step, step)
    return numbers


@dataclass(frozen=True)
class Batch:
    blocks: Ints  # every sequence's blocks, end to end
    table_starts: Ints  # where each sequence's blocks begin in `blocks`
    seq_lens: Ints
    query_lens: Ints
    block_size: int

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
        readers = np.arange(len(self.seq_lens)).repeat(ceil_div(self.seq_lens, size))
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

    def first_keys(self, window: int | None) -> Ints:
        """The earliest position that any query of each chunk sees."""
        return np.maximum(self.starts - (window - 1), 0) if window else np.zeros_like(self.starts)

    def block_counts(self, window: int | None, block_size: int) -> Ints:
        return ceil_div(self.stops, block_size) - self.first_keys(window) // block_size


def read_batch(
    block_tables: Any, seq_lens: Any, query_lens: Any, num_blocks: int, block_size: int
) -> Batch:
    """Check a caller's tables and lengths. Entries past a sequence's length are never looked at."""
    lengths = integers("seq_lens", seq_lens, 1)
    queries = np.ones_like(lengths) if query_lens is None else integers("query_lens", query_lens, 1)
    if len(queries) != len(lengths):
        raise InputError(f"query_lens has {len(queries)} entries but seq_lens has {len(lengths)}.")
    if (wrong := (queries < 1) | (queries > lengths)).any():
        i = wrong.argmax()
        raise InputError(
            f"Sequence {i} has length {lengths[i]} and query length {queries[i]}. "
            "It needs at least one query, and its length includes its queries."
        )
    counts = (lengths - 1) // block_size + 1
    blocks = _used_blocks(block_tables, lengths, counts, block_size)
    table_starts = starts_of(counts)
    # As unsigned numbers the negative ids are huge, so one pass finds both faults.
    if blocks.size and blocks.view(np.uint64).max() >= num_blocks:
        at = ((blocks < 0) | (blocks >= num_blocks)).argmax()
        sequence = np.searchsorted(table_starts, at, "right") - 1
        raise InputError(
            f"Sequence {sequence} uses block id {blocks[at]}, "
            f"out of range for a cache of {num_blocks} blocks (0 to {num_blocks - 1})."
        )
    return Batch(blocks, table_starts, lengths, queries, block_size)


def integers(name: str, values: Any, rank: int) -> Ints:
    """A list, array or tensor as an int64 array of the given rank."""
    try:
        array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array of integers: {error}") from None
    if array.ndim != rank:
        raise InputError(f"{name} has shape {array.shape} but must have {rank} dimension(s).")
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{name} must hold integers, not {array.dtype} such as {array.flat[0]}.")
    return array.astype(np.int64, copy=False)


def _used_blocks(tables: Any, lengths: Ints, counts: Ints, block_size: int) -> Ints:
    try:
        num_tables = len(tables)
        ragged = isinstance(tables, Sequence) or num_tables == 0
        held = np.array([len(row) for row in tables], np.int64) if ragged else None
    except TypeError:
        raise InputError(
            f"block_tables must hold one list of block ids per sequence, not {tables!r:.60}."
        ) from None
    if num_tables != len(lengths):
        raise InputError(f"block_tables has {num_tables} rows but seq_lens has {len(lengths)}.")
    if held is None:
        tables = integers("block_tables", tables, 2)
        held = np.full_like(counts, tables.shape[1])
    if (short := held < counts).any():
        i = short.argmax()
        raise InputError(
            f"Sequence {i} has {lengths[i]} tokens but its block table holds "
            f"{held[i]} blocks of {block_size}."
        )
    if ragged:
        used = (row[:count] for row, count in zip(tables, counts.tolist(), strict=True))
        rows = (row.tolist() if hasattr(row, "tolist") else row for row in used)
        return integers("block_tables", list(chain.from_iterable(rows)), 1)
    if counts.min() == tables.shape[1]:
        return tables.ravel()
    return tables.ravel()[ranges(np.arange(num_tables) * tables.shape[1], counts)]
