"""Reads and checks a caller's block tables, in rows or in CSR form."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hpu_attn.attention.planning.batch import (
    Batch,
    Ints,
    ceil_div,
    first_visible,
    ranges,
    starts_of,
)
from hpu_attn.config.errors import InputError


class Tables(NamedTuple):
    """Every sequence that the caller gave, the empty ones included."""

    blocks: Ints  # those that the lengths reach, end to end
    seq_lens: Ints
    query_lens: Ints
    block_size: int

    @classmethod
    def in_rows(cls, tables: Any, seq_lens: Any, query_lens: Any, block_size: int) -> "Tables":
        """Entries past a sequence's length are never looked at."""
        lengths = integers("seq_lens", seq_lens, 1)
        queries = None if query_lens is None else integers("query_lens", query_lens, 1)
        if queries is not None and len(queries) != len(lengths):
            raise InputError(
                f"query_lens has {len(queries)} entries but seq_lens has {len(lengths)}."
            )
        queries, counts = _checked_queries(lengths, queries), (lengths - 1) // block_size + 1
        return cls(_used_blocks(tables, lengths, counts, block_size), lengths, queries, block_size)

    @classmethod
    def in_csr(
        cls, indptr: Any, indices: Any, last_page_len: Any, qo_indptr: Any, block_size: int
    ) -> "Tables":
        last, blocks = integers("last_page_len", last_page_len, 1), integers("indices", indices, 1)
        counts = _run_lengths("indptr", indptr, len(last))
        if counts.sum() > len(blocks):
            raise InputError(
                f"indptr ends at {counts.sum()} but indices has {len(blocks)} entries."
            )
        if (wrong := (counts > 0) & ((last < 1) | (last > block_size))).any():
            i = wrong.argmax()
            raise InputError(f"last_page_len[{i}]={last[i]} must be from 1 to {block_size}.")
        lengths = np.where(counts > 0, (counts - 1) * block_size + last, 0)
        queries = None if qo_indptr is None else _run_lengths("qo_indptr", qo_indptr, len(last))
        return cls(blocks[: counts.sum()], lengths, _checked_queries(lengths, queries), block_size)

    def batch(self, num_blocks: int, window: int | None = None) -> Batch:
        """Of the sequences that have both keys and queries."""
        blocks, lengths, queries, size = self
        counts = ceil_div(lengths, size)
        starts, attending = starts_of(counts), np.minimum(lengths, queries) > 0
        if not window and attending.all():
            _check_ids(blocks, counts, num_blocks)
            return Batch(blocks, starts, lengths, queries, size)
        first = first_visible(lengths - queries, window) // size
        seen = ranges(starts + first, (counts - first) * attending)
        checked = np.where(blocks == -1, 0, blocks)  # -1 may stand for a block that no query sees.
        checked[seen] = blocks[seen]
        _check_ids(checked, counts, num_blocks)
        starts = (starts_of((counts - first) * attending) - first)[attending]
        return Batch(blocks[seen], starts, lengths[attending], queries[attending], size, window)


def _checked_queries(lengths: Ints, queries: Ints | None) -> Ints:
    queries = np.ones_like(lengths) if queries is None else queries
    if (wrong := (queries < 0) | ((queries > lengths) & (lengths != 0))).any():
        i = wrong.argmax()
        raise InputError(
            f"Sequence {i} has length {lengths[i]} and query length {queries[i]}. "
            "Neither can be negative, and a length other than 0 includes its queries."
        )
    return queries


def _run_lengths(name: str, pointers: Any, sequences: int) -> Ints:
    pointers = integers(name, pointers, 1)
    if len(pointers) != sequences + 1:
        raise InputError(
            f"{name} has {len(pointers)} entries, but {sequences} sequences need {sequences + 1}."
        )
    if (wrong := np.append(pointers[0] != 0, pointers[1:] < pointers[:-1])).any():
        i = wrong.argmax()
        raise InputError(f"{name}[{i}]={pointers[i]}, but it must start at 0 and never fall.")
    return np.diff(pointers)


def _check_ids(blocks: Ints, counts: Ints, num_blocks: int) -> None:
    # As unsigned numbers the negative ids are huge, so one pass finds both faults.
    if blocks.size and blocks.view(np.uint64).max() >= num_blocks:
        at = ((blocks < 0) | (blocks >= num_blocks)).argmax()
        sequence = np.searchsorted(counts.cumsum(), at, "right")
        hint = " Only a block that has left the window may be -1." * int(blocks[at] == -1)
        raise InputError(
            f"Sequence {sequence} uses block id {blocks[at]}, "
            f"out of range for a cache of {num_blocks} blocks (0 to {num_blocks - 1}).{hint}"
        )


def read_batch(
    block_tables: Any,
    seq_lens: Any,
    query_lens: Any,
    num_blocks: int,
    block_size: int,
    window: int | None = None,
) -> Batch:
    return Tables.in_rows(block_tables, seq_lens, query_lens, block_size).batch(num_blocks, window)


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
