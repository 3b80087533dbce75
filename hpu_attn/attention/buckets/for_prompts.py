"""The prompt buckets.

The planner cuts a chunk that no bucket holds. So the buckets cover every step once one of them
holds the longest context.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.optimiser import UNSERVED, choose, sizes_up_to
from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.packing import BOUNDED_FROM, MOST_WASTE, PromptBuckets
from hpu_attn.attention.planning.prefill import LARGEST_TILE, PrefillShape
from hpu_attn.attention.planning.step_time import Shape, needed_pairs, prefill_time

MOST_FLAT_PAIRS = 2**21  # of a decode with several queries to a row: its logits are held whole


def fitted(limits: Limits, sizes: Iterable[tuple[int, int, int]]) -> list[Shape]:
    """vllm-gaudi's (batch, query, context blocks), and one for the longest context if none is."""
    size = limits.block_size
    return completed(limits, (PrefillShape(rows, n, blocks * size) for rows, n, blocks in sizes))


def completed(limits: Limits, shapes: Iterable[Shape]) -> list[Shape]:
    """Cut the shapes down to the limits, and add one for the longest context if none is."""
    kept, longest = [limits.cut_prompt(shape) for shape in shapes], limits.longest_sequence - 1
    dense = [shape for shape in kept if isinstance(shape, PrefillShape)]
    if all(shape.context < longest for shape in dense):
        queries = max((shape.queries for shape in dense), default=limits.longest_chunk)
        kept.append(PrefillShape(1, queries, longest))
    return kept


@lru_cache
def cheapest(limits: Limits, budget: int) -> list[Shape]:
    """The `budget` buckets that waste the least time and the fewest multiplications."""
    candidates = PromptBuckets(list(dict.fromkeys(_candidates(limits))), limits.block_size)
    table = np.array(list(_steps(limits)))
    count, queries, context = table[:, :3].astype(np.int64).T
    time, pairs = served_by_one(candidates, count, queries, context)
    needed = count * needed_pairs(queries, context)
    slowdown = time / prefill_time(count * queries, count * (context + queries), needed)[:, None]
    waste = np.where((count * queries >= BOUNDED_FROM)[:, None], pairs / needed[:, None], 1)
    # Passing the bound is charged however rare the step is, but less where queries see few keys.
    excess = np.where(waste > MOST_WASTE, np.minimum(waste / MOST_WASTE, 2) - 0.8, 0)
    excess *= 20 * np.minimum(needed / (count * queries * 32), 1)[:, None] ** 0.5
    loss = table[:, 3:] * (1.5 * slowdown + waste.clip(max=8)) + excess
    losses = np.where(np.isfinite(time), loss, UNSERVED)
    return [candidates.shapes[i] for i in choose(losses, budget)]


def served_by_one(
    candidates: PromptBuckets, count: Ints, queries: Ints, context: Ints
) -> tuple[np.ndarray, np.ndarray]:
    """[steps, candidates]: the time and the pairs of each step in each candidate.

    What is left of a chunk after filling a candidate goes to some smaller bucket, which is taken
    to be twice as large as it needs to be.
    """
    passes = candidates.passes(count, queries, context)
    time, pairs = passes * candidates.times, passes * candidates.pairs
    size = np.array([shape.queries for shape in candidates.shapes])
    left = queries[:, None] % size
    left_pairs = 2 * needed_pairs(left, (context + queries)[:, None] - left)
    left_time = prefill_time(2 * left, (context + queries)[:, None], left_pairs)
    is_cut = np.array([shape.rows == 1 for shape in candidates.shapes]) & (queries[:, None] > size)
    smaller = (is_cut & (left > 0) & (2 * left < size)) * count[:, None]
    time += smaller * (left_time - candidates.times)
    return time, pairs + smaller * (left_pairs - candidates.pairs)


def _candidates(limits: Limits) -> Iterator[Shape]:
    size, most, longest = limits.block_size, limits.max_num_batched_tokens, limits.longest_sequence
    for queries in sizes_up_to(limits.longest_chunk, 4, 64).tolist():
        yield PrefillShape(1, queries, 0)
    for queries in sizes_up_to(min(limits.longest_chunk, 1024), 2, 2).tolist():
        for rows in sizes_up_to(min(most // queries, limits.max_num_seqs), 1).tolist():
            if rows * queries >= min(most, 96):
                yield PrefillShape(rows, queries, 0)
    for queries in sizes_up_to(min(limits.longest_chunk, LARGEST_TILE), 2, 32).tolist():
        for context in sizes_up_to(max(longest - 1, 1), 2, 128).tolist():
            yield PrefillShape(1, queries, context)
    for queries in (2, 4, 8, 16, 32):
        for rows in (8, 32, 64):
            top = min(limits.decode_blocks(rows), MOST_FLAT_PAIRS // (queries * size))
            if top and 128 <= rows * queries <= min(most, 1024):
                for blocks in sizes_up_to(top, 1, rows).tolist():
                    yield DecodeShape(rows, 0, blocks, queries)


def _steps(limits: Limits) -> Iterator[tuple[int, int, int, float]]:
    """Steps of equal chunks: their count, their queries and context, and the step's likelihood."""
    most, longest = limits.max_num_batched_tokens, limits.longest_sequence

    def awkward(top: int, per_doubling: int) -> list[int]:
        """Sizes just above the round ones, which are padded most."""
        return np.union1d(sizes_up_to(top, per_doubling) + 1, 1).clip(max=top).tolist()

    yield 1, 1, longest - 1, 1.0
    for queries in awkward(limits.longest_chunk, 4):
        typical = min(queries / 64, 1)
        counts = {1, BOUNDED_FROM // queries + 1, min(8, most // queries), most // queries}
        for count in {min(n, limits.max_num_seqs, most // queries) for n in counts}:
            yield count, queries, 0, typical * (8 if count == 1 else 3)
    for queries in awkward(limits.longest_chunk, 2):
        # Long prompts arrive in chunks of the largest size, which take most of the time.
        typical = min(queries / 64, (queries / 64) ** 0.2) * (
            6 if queries >= limits.longest_chunk else 1
        )
        least = min(-(-BOUNDED_FROM // queries), limits.max_num_seqs, most // queries)
        for context in awkward(max(longest - queries, 1), 2):
            if (context == 1 or context > min(64, longest // 4)) and context + queries <= longest:
                for count in {least, max(least, min(16, 512 // queries, limits.max_num_seqs))}:
                    yield (
                        count,
                        queries,
                        context,
                        typical * (1 if count == least else 0.3) * min(context / 128, 1),
                    )
