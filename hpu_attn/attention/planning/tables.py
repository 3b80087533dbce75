"""Checks the block tables that a caller of the library gives, and reads them into a `Batch`."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hpu_attn.attention.planning.batch import (
    Batch,
    Ints,
    ceil_div,
    first_visible,
    ranges,
    starts_of,
)
from hpu_attn.config.errors import InputError


def read_batch(
    block_tables: ArrayLike,
    seq_lens: ArrayLike,
    query_lens: ArrayLike | None,
    num_blocks: int,
    block_size: int,
    window: int | None = None,
) -> Batch:
    """Read block tables into a batch that is ready to be planned."""
    batch = read_block_tables(block_tables, seq_lens, query_lens, block_size)
    return visible_batch(batch, num_blocks, window)


def read_block_tables(
    block_tables: ArrayLike, seq_lens: ArrayLike, query_lens: ArrayLike | None, block_size: int
) -> Batch:
    """Read one table for each sequence, as vLLM has them. Ids past its length are ignored.

    The batch has every sequence, empty or not, and must go through `visible_batch`.
    """
    lengths = integers("seq_lens", seq_lens, 1)
    queries = np.ones_like(lengths)
    if query_lens is not None:
        queries = integers("query_lens", query_lens, 1)
    if len(queries) != len(lengths):
        raise InputError(f"query_lens has {len(queries)} entries but seq_lens has {len(lengths)}.")
    _check_lengths(lengths, queries)
    block_counts = (lengths - 1) // block_size + 1  # `ceil_div` would overflow on a huge length.
    blocks = _blocks_in_use(block_tables, lengths, block_counts, block_size)
    return Batch(blocks, starts_of(block_counts), lengths, queries, block_size)


def read_csr_tables(
    indptr: ArrayLike,
    indices: ArrayLike,
    last_page_len: ArrayLike,
    qo_indptr: ArrayLike | None,
    block_size: int,
) -> Batch:
    """Do what `read_block_tables` does, for page tables in FlashInfer's CSR form."""
    last_lens = integers("last_page_len", last_page_len, 1)
    blocks = integers("indices", indices, 1)
    num_seqs = len(last_lens)
    block_counts = _lengths_from_indptr("indptr", indptr, num_seqs)
    num_used = block_counts.sum()
    if num_used > len(blocks):
        raise InputError(f"indptr ends at {num_used} but indices has {len(blocks)} entries.")
    has_blocks = block_counts > 0
    is_wrong = has_blocks & ((last_lens < 1) | (last_lens > block_size))
    if is_wrong.any():
        i = is_wrong.argmax()
        raise InputError(f"last_page_len[{i}]={last_lens[i]} must be from 1 to {block_size}.")

    lengths = np.where(has_blocks, (block_counts - 1) * block_size + last_lens, 0)
    queries = np.ones_like(lengths)
    if qo_indptr is not None:
        queries = _lengths_from_indptr("qo_indptr", qo_indptr, num_seqs)
    _check_lengths(lengths, queries)
    return Batch(blocks[:num_used], starts_of(block_counts), lengths, queries, block_size)


def visible_batch(batch: Batch, num_blocks: int, window: int | None) -> Batch:
    """Check the block ids of a batch that was just read, and keep only what its queries see.

    That leaves out the sequences without keys or queries, and the blocks before the window.
    """
    attends = np.minimum(batch.seq_lens, batch.query_lens) > 0
    if not window and attends.all():
        _check_block_ids(batch.blocks, batch.table_starts, num_blocks)
        return batch

    first_columns = first_visible(batch.context_lens, window) // batch.block_size
    num_visible = (ceil_div(batch.seq_lens, batch.block_size) - first_columns) * attends
    visible = ranges(batch.table_starts + first_columns, num_visible)
    # -1 may stand for a block that no query sees.
    to_check = np.where(batch.blocks == -1, 0, batch.blocks)
    to_check[visible] = batch.blocks[visible]
    _check_block_ids(to_check, batch.table_starts, num_blocks)
    return Batch(
        blocks=batch.blocks[visible],
        table_starts=(starts_of(num_visible) - first_columns)[attends],
        seq_lens=batch.seq_lens[attends],
        query_lens=batch.query_lens[attends],
        block_size=batch.block_size,
        window=window,
    )


def integers(name: str, values: object, rank: int) -> Ints:
    """Return a caller's list, array or tensor as an int64 array, which must have this rank."""
    try:
        array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array of integers: {error}") from None
    if array.ndim != rank:
        raise InputError(f"{name} has shape {array.shape} but must have {rank} dimension(s).")
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{name} must hold integers, not {array.dtype} such as {array.flat[0]}.")
    return array.astype(np.int64, copy=False)


def _check_lengths(seq_lens: Ints, query_lens: Ints) -> None:
    is_wrong = (query_lens < 0) | ((query_lens > seq_lens) & (seq_lens != 0))
    if is_wrong.any():
        i = is_wrong.argmax()
        raise InputError(
            f"Sequence {i} has length {seq_lens[i]} and query length {query_lens[i]}. "
            "Neither can be negative, and a length other than 0 includes its queries."
        )


def _lengths_from_indptr(name: str, values: ArrayLike, num_seqs: int) -> Ints:
    indptr = integers(name, values, 1)
    if len(indptr) != num_seqs + 1:
        raise InputError(
            f"{name} has {len(indptr)} entries, but {num_seqs} sequences need {num_seqs + 1}."
        )
    is_wrong = np.append(indptr[0] != 0, indptr[1:] < indptr[:-1])
    if is_wrong.any():
        i = is_wrong.argmax()
        raise InputError(f"{name}[{i}]={indptr[i]}, but it must start at 0 and never fall.")
    return np.diff(indptr)


def _check_block_ids(blocks: Ints, table_starts: Ints, num_blocks: int) -> None:
    # As unsigned numbers the negative ids are huge, so one pass finds both faults.
    if blocks.size == 0 or blocks.view(np.uint64).max() < num_blocks:
        return
    i = ((blocks < 0) | (blocks >= num_blocks)).argmax()
    sequence = np.searchsorted(table_starts, i, "right") - 1
    message = (
        f"Sequence {sequence} uses block id {blocks[i]}, "
        f"out of range for a cache of {num_blocks} blocks (0 to {num_blocks - 1})."
    )
    if blocks[i] == -1:
        message += " Only a block that has left the window may be -1."
    raise InputError(message)


def _blocks_in_use(tables: Any, seq_lens: Ints, block_counts: Ints, block_size: int) -> Ints:
    """Return the first `block_counts[i]` ids of each table, end to end.

    `tables` is whatever the caller gave: a sequence of rows, or a padded array or tensor.
    """
    try:
        num_tables = len(tables)
        is_ragged = isinstance(tables, Sequence) or num_tables == 0
        if is_ragged:
            table_lens = np.array([len(table) for table in tables], np.int64)
    except TypeError:
        raise InputError(
            f"block_tables must hold one list of block ids per sequence, not {tables!r:.60}."
        ) from None
    if num_tables != len(seq_lens):
        raise InputError(f"block_tables has {num_tables} rows but seq_lens has {len(seq_lens)}.")
    if not is_ragged:
        tables = integers("block_tables", tables, 2)
        table_lens = np.full_like(block_counts, tables.shape[1])
    is_short = table_lens < block_counts
    if is_short.any():
        i = is_short.argmax()
        raise InputError(
            f"Sequence {i} has {seq_lens[i]} tokens but its block table holds "
            f"{table_lens[i]} blocks of {block_size}."
        )

    if is_ragged:
        used = (table[:count] for table, count in zip(tables, block_counts.tolist(), strict=True))
        lists = (ids.tolist() if hasattr(ids, "tolist") else ids for ids in used)
        return integers("block_tables", list(chain.from_iterable(lists)), 1)
    width = tables.shape[1]
    if block_counts.min() == width:
        return tables.ravel()
    return tables.ravel()[ranges(np.arange(num_tables) * width, block_counts)]
