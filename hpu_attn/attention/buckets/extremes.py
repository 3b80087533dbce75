"""Decode buckets that bound what a rare step can cost, whatever traffic the others are fitted to.

Each function takes the `largest` bucket of a path, and gives others of that path.
"""

from dataclasses import replace

import numpy as np

from hpu_attn.attention.buckets.covering import bounding_sizes, most_shared_blocks
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning import padding
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.step_time import StepTime

_LONE_ROWS = 4
_LONE_BLOCKS = 16
_SYSTEM_PROMPT = 4096  # tokens
_SHORT_SUFFIX_BLOCKS = 4
_LONG_SUFFIX_BLOCKS = 32


def for_lone_request(largest: DecodeShape) -> DecodeShape:
    return _resized(largest, min(largest.rows, _LONE_ROWS), _LONE_BLOCKS)


def for_longest_prefix(shape: DecodeShape, limits: Limits) -> DecodeShape:
    """Let a bucket read a prefix of any length once."""
    shared = min(limits.blocks_per_sequence, most_shared_blocks(shape.tokens, limits))
    return replace(shape, shared=shared)


def for_few_on_a_prefix(largest: DecodeShape, limits: Limits) -> list[DecodeShape]:
    """Serve small batches after the longest prefix, and with short turns after a system prompt."""
    system_prompt = min(ceil_div(_SYSTEM_PROMPT, limits.block_size), limits.blocks_per_sequence)
    shapes = []
    for rows in _small_batches(largest):
        longest = for_longest_prefix(replace(largest, rows=rows), limits).shared
        shapes.append(_after_prefix(largest, rows, longest, _LONG_SUFFIX_BLOCKS))
        if rows > _LONE_ROWS:
            shapes.append(_after_prefix(largest, rows, system_prompt, _SHORT_SUFFIX_BLOCKS))
    return shapes


def for_large_batches(largest: DecodeShape, limits: Limits, time: StepTime) -> list[DecodeShape]:
    """Give a whole graph to every plain decode that the bound on padding applies to."""
    sizes = bounding_sizes(limits, time.card.profile.tile_tokens)
    large = [rows for rows in sizes if padding.BOUNDED_FROM <= rows < largest.rows]
    return [replace(largest, rows=rows) for rows in large]


def for_small_batches(largest: DecodeShape, limits: Limits, time: StepTime) -> list[DecodeShape]:
    """Give each size of batch a ladder of blocks, so fine that more rows are never worth it."""
    shapes = []
    for rows in _small_batches(largest):
        blocks = np.arange(1, min(largest.entries, limits.decode_blocks(rows)) + 1)
        sliced = blocks if largest.sliced else 0
        times = time.decode(rows, sliced, blocks - sliced, largest.queries, 0)
        times = times + time.card.outside_attention(rows * largest.queries)
        rung = len(blocks)
        while rung:  # Each rung serves the sizes that it slows down by no more than that price.
            shapes.append(_resized(largest, rows, rung))
            quickest_served = times[rung - 1] / (1 + padding.PRICE_OF_EMPTY_ROWS)
            rung = int(times.searchsorted(quickest_served))
    return shapes


def _small_batches(largest: DecodeShape) -> list[int]:
    """List the numbers of rows with which no batch is padded by more than `most_rows` allows."""
    sizes = []
    rows = padding.most_rows(1)
    while rows < min(largest.rows, padding.BOUNDED_FROM):
        sizes.append(rows)
        rows = padding.most_rows(rows)
    return sizes


def _after_prefix(largest: DecodeShape, rows: int, shared: int, suffix_blocks: int) -> DecodeShape:
    blocks = rows * suffix_blocks
    if largest.sliced:  # A slice spans the shared blocks too.
        blocks += shared
    return replace(_resized(largest, rows, blocks), shared=shared)


def _resized(largest: DecodeShape, rows: int, blocks: int) -> DecodeShape:
    sliced = min(largest.sliced, blocks)
    return replace(largest, rows=rows, sliced=sliced, gathered=min(largest.gathered, blocks))
