"""A step's sequences, checked and flattened to the blocks that they use."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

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

    def tokens_of(self, sequences: Ints) -> tuple[Ints, Ints, Ints]:
        """For each query of `sequences`: its place in the step, its sequence and its position."""
        counts = self.query_lens[sequences]
        places = ranges(starts_of(self.query_lens)[sequences], counts)
        return places, sequences.repeat(counts), ranges(self.seq_lens[sequences] - counts, counts)

    def positions_and_slots(self) -> tuple[Ints, Ints]:
        """Each query's position in its sequence, and the slot that holds its key and value."""
        _, sequences, positions = self.tokens_of(np.arange(len(self.seq_lens)))
        column, offset = np.divmod(positions, self.block_size)
        blocks = self.blocks[self.table_starts[sequences] + column]
        return positions, blocks * self.block_size + offset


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
