"""The prompt buckets.

The planner cuts a chunk that no bucket holds. So the buckets cover every step once one of them
holds the longest context.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.optimiser import UNSERVED, choose, sizes_up_to
from hpu_attn.attention.planning.batch import Ints, ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.packing import BOUNDED_FROM, MOST_WASTE, PromptBuckets
from hpu_attn.attention.planning.prefill import LARGEST_TILE, PrefillShape
from hpu_attn.attention.planning.step_time import Shape, needed_pairs, prefill_time

MOST_FLAT_PAIRS = 2**21  # of a decode with several queries to a row: its logits are held whole


class _Step(NamedTuple):
    """A step of equal chunks."""

    chunks: int
    queries: int
    context: int
    likelihood: float


def completed(limits: Limits, shapes: Iterable[Shape]) -> list[Shape]:
    """Cut the shapes down to the limits, and add one for the longest context if none is."""
    kept = [limits.cut_prompt(shape) for shape in shapes]
    prefills = [shape for shape in kept if isinstance(shape, PrefillShape)]
    longest_context = limits.longest_sequence - 1
    if all(shape.context < longest_context for shape in prefills):
        queries = max((shape.queries for shape in prefills), default=limits.longest_chunk)
        kept.append(PrefillShape(1, queries, longest_context))
    return kept


@lru_cache
def cheapest(limits: Limits, budget: int) -> list[Shape]:
    """Choose the `budget` buckets that waste the least time and the fewest multiplications."""
    candidates = PromptBuckets(list(dict.fromkeys(_candidates(limits))), limits.block_size)
    steps = [_Step(1, 1, limits.longest_sequence - 1, likelihood=1.0)]
    steps += _steps_without_context(limits)
    steps += _steps_with_context(limits)
    chunks = np.array([step.chunks for step in steps])
    queries = np.array([step.queries for step in steps])
    context = np.array([step.context for step in steps])
    likelihood = np.array([step.likelihood for step in steps])
    tokens = chunks * queries
    needed = chunks * needed_pairs(queries, context)
    exact_time = prefill_time(tokens, chunks * (context + queries), needed)
    # The matrices are [steps, candidates].
    time, pairs = served_by_one(candidates, chunks, queries, context)
    slowdown = time / exact_time[:, None]
    waste = np.where((tokens >= BOUNDED_FROM)[:, None], pairs / needed[:, None], 1)
    # Passing the bound is charged however rare the step is, but less where queries see few keys.
    excess = np.where(waste > MOST_WASTE, np.minimum(waste / MOST_WASTE, 2) - 0.8, 0)
    excess *= 20 * np.minimum(needed / (tokens * 32), 1)[:, None] ** 0.5
    loss = likelihood[:, None] * (1.5 * slowdown + waste.clip(max=8)) + excess
    losses = np.where(np.isfinite(time), loss, UNSERVED)
    return [candidates.shapes[i] for i in choose(losses, budget)]


def served_by_one(
    candidates: PromptBuckets, chunks: Ints, queries: Ints, context: Ints
) -> tuple[np.ndarray, np.ndarray]:
    """Return the time and the pairs of each step in each candidate, as [steps, candidates].

    What is left of a chunk after filling a candidate goes to some smaller bucket, which is taken
    to be twice as large as it needs to be.
    """
    passes = candidates.passes(chunks, queries, context)
    room = np.array([shape.queries for shape in candidates.shapes])
    has_one_row = np.array([shape.rows == 1 for shape in candidates.shapes])
    length = (context + queries)[:, None]
    left = queries[:, None] % room
    left_pairs = 2 * needed_pairs(left, length - left)
    left_time = prefill_time(2 * left, length, left_pairs)
    is_cut = has_one_row & (queries[:, None] > room)
    smaller_passes = (is_cut & (left > 0) & (2 * left < room)) * chunks[:, None]
    time = passes * candidates.times + smaller_passes * (left_time - candidates.times)
    pairs = passes * candidates.pairs + smaller_passes * (left_pairs - candidates.pairs)
    return time, pairs


def _candidates(limits: Limits) -> Iterator[Shape]:
    most_tokens = limits.max_num_batched_tokens
    # One whole prompt.
    for queries in sizes_up_to(limits.longest_chunk, per_doubling=4, least=64).tolist():
        yield PrefillShape(1, queries, 0)
    # Several short prompts.
    for queries in sizes_up_to(min(limits.longest_chunk, 1024), per_doubling=2, least=2).tolist():
        most_rows = min(most_tokens // queries, limits.max_num_seqs)
        for rows in sizes_up_to(most_rows, per_doubling=1).tolist():
            if rows * queries >= min(most_tokens, 96):
                yield PrefillShape(rows, queries, 0)
    # One chunk after a context.
    longest_tile = min(limits.longest_chunk, LARGEST_TILE)
    longest_context = max(limits.longest_sequence - 1, 1)
    for queries in sizes_up_to(longest_tile, per_doubling=2, least=32).tolist():
        for context in sizes_up_to(longest_context, per_doubling=2, least=128).tolist():
            yield PrefillShape(1, queries, context)
    # Many short chunks after contexts, which run as a decode.
    for queries in (2, 4, 8, 16, 32):
        for rows in (8, 32, 64):
            most_blocks = MOST_FLAT_PAIRS // (queries * limits.block_size)
            most_blocks = min(most_blocks, limits.decode_blocks(rows))
            if most_blocks and 128 <= rows * queries <= min(most_tokens, 1024):
                for blocks in sizes_up_to(most_blocks, per_doubling=1, least=rows).tolist():
                    yield DecodeShape(rows, 0, blocks, queries)


def _steps_without_context(limits: Limits) -> Iterator[_Step]:
    for queries in _awkward_sizes(limits.longest_chunk, per_doubling=4):
        likelihood = min(queries / 64, 1)
        most = limits.max_num_batched_tokens // queries
        wanted = {1, BOUNDED_FROM // queries + 1, min(8, most), most}
        for chunks in {min(count, limits.max_num_seqs, most) for count in wanted}:
            yield _Step(chunks, queries, 0, likelihood * (8 if chunks == 1 else 3))


def _steps_with_context(limits: Limits) -> Iterator[_Step]:
    longest = limits.longest_sequence
    for queries in _awkward_sizes(limits.longest_chunk, per_doubling=2):
        likelihood = min(queries / 64, (queries / 64) ** 0.2)
        if queries >= limits.longest_chunk:
            likelihood *= 6  # Long prompts arrive in such chunks, which take most of the time.
        most = min(limits.max_num_seqs, limits.max_num_batched_tokens // queries)
        few = min(ceil_div(BOUNDED_FROM, queries), most)
        many = max(few, min(16, 512 // queries, limits.max_num_seqs))
        for context in _awkward_sizes(max(longest - queries, 1), per_doubling=2):
            if 1 < context <= min(64, longest // 4) or context + queries > longest:
                continue
            for chunks in {few, many}:
                share = 1 if chunks == few else 0.3
                yield _Step(chunks, queries, context, likelihood * share * min(context / 128, 1))


def _awkward_sizes(top: int, per_doubling: int) -> list[int]:
    """The sizes just above the round ones, which are padded most."""
    return np.union1d(sizes_up_to(top, per_doubling) + 1, 1).clip(max=top).tolist()
