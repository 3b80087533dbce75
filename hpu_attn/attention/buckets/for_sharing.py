"""The buckets that read shared blocks once.

They need not cover every step, since one that none of them holds takes an ordinary bucket.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.for_decode import GATHER, Family
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.optimiser import choose, sizes_up_to
from hpu_attn.attention.buckets.traffic import sharing_steps
from hpu_attn.attention.planning.batch import Ints, ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.step_time import WEIGHTS, needed_pairs, prefill_time, shared_time

MOST_PAIRS = 2**25  # of a query and a shared key: their mask is held whole


class _Sizes(NamedTuple):
    """The sizes of some steps or buckets. Each array has a number for each."""

    rows: Ints
    blocks: Ints  # sliced or gathered
    shared: Ints

    def select(self, which: np.ndarray) -> "_Sizes":
        return _Sizes(self.rows[which], self.blocks[which], self.shared[which])

    def shapes(self, family: Family) -> list[DecodeShape]:
        sizes = zip(self.rows.tolist(), self.blocks.tolist(), self.shared.tolist(), strict=True)
        return [family.shape(rows, blocks, shared) for rows, blocks, shared in sizes]


@lru_cache
def for_decodes(limits: Limits, family: Family, budget: int, scattered: bool) -> list[DecodeShape]:
    """With `scattered`, one slice reaches the end of the cache, since no gather may run instead."""
    limits = limits.in_rows(family.queries)
    size = limits.block_size
    traffic = sharing_steps(limits, limits.decode_tokens, shortest_suffix=64, longest_suffix=2048)
    rows = traffic.sequences
    suffix_blocks = rows * ceil_div(traffic.suffix_tokens, size)
    blocks = suffix_blocks
    if family.sliced_eighths:  # A slice spans the shared blocks too.
        blocks = suffix_blocks + traffic.shared_blocks
    steps = _Sizes(
        rows, blocks.clip(max=limits.num_blocks), traffic.shared_blocks.clip(max=limits.num_blocks)
    )

    def time(sizes: _Sizes) -> np.ndarray:
        of_shared = shared_time(sizes.rows * family.queries, sizes.shared * size)
        return np.asarray(family.time(limits, sizes.rows, sizes.blocks) + of_shared)

    gathering = Family(sliced_eighths=0, queries=family.queries)
    unshared_time = gathering.time(limits, rows, suffix_blocks + rows * traffic.prefix_blocks)
    # Attention counts more than its share of this model's time, since that is all there is to gain.
    ignored_time = 0.9 * (WEIGHTS + rows * family.queries)
    candidates = _candidates(steps, family.queries * size)
    chosen = _cheapest(steps, candidates, time, unshared_time, ignored_time, budget - scattered)
    shapes = chosen.shapes(family)
    if scattered and shapes:
        most_rows = int(chosen.rows.max())
        shapes.append(family.shape(most_rows, limits.num_blocks, int(chosen.shared.max())))
    return shapes


@lru_cache
def for_prompts(limits: Limits, budget: int) -> list[DecodeShape]:
    """These buckets read every block as a shared one, so prompts of any lengths lie end to end."""
    size = limits.block_size
    most_prompts = min(limits.max_num_seqs, 64, limits.max_num_batched_tokens)
    traffic = sharing_steps(limits, most_prompts, shortest_suffix=8, longest_suffix=256)
    prompts = traffic.sequences
    queries = np.minimum(traffic.suffix_tokens, min(limits.max_num_batched_tokens, 2048) // prompts)
    blocks = traffic.shared_blocks + prompts * ceil_div(queries, size)
    steps = _Sizes(prompts * queries, np.zeros_like(blocks), blocks.clip(max=limits.num_blocks))

    def time(sizes: _Sizes) -> np.ndarray:
        return np.asarray(WEIGHTS + sizes.rows + shared_time(sizes.rows, sizes.shared * size))

    context = traffic.prefix_blocks * size
    time_of_one = prefill_time(queries, context + queries, needed_pairs(queries, context))
    unshared_time = prompts * time_of_one
    ignored_time = np.zeros_like(unshared_time)
    candidates = _candidates(steps, size)
    return _cheapest(steps, candidates, time, unshared_time, ignored_time, budget).shapes(GATHER)


def _candidates(steps: _Sizes, pairs_per_row_and_block: int) -> _Sizes:
    """Combine round sizes up to those of the largest steps."""

    def axis(sizes: Ints, per_doubling: int) -> Ints:
        if not sizes.any():
            return np.array([0])
        return sizes_up_to(int(sizes.max()), per_doubling, least=8)

    rows, blocks, shared = np.meshgrid(
        axis(steps.rows, 1), axis(steps.blocks, 2), axis(steps.shared, 2)
    )
    grid = _Sizes(rows.ravel(), blocks.ravel(), shared.ravel())
    return grid.select(grid.rows * grid.shared * pairs_per_row_and_block <= MOST_PAIRS)


def _cheapest(
    steps: _Sizes,
    candidates: _Sizes,
    time: Callable[[_Sizes], np.ndarray],
    unshared_time: np.ndarray,
    ignored_time: np.ndarray,
    budget: int,
) -> _Sizes:
    """Choose the candidates that slow the steps down least.

    A step takes the time of its bucket, or its `unshared_time` if that is less. Its `ignored_time`
    is left out of both.
    """
    if not (len(candidates.rows) and budget):
        return candidates.select(np.array([], np.int64))
    # The matrices are [steps, candidates].
    holds = (
        (candidates.rows >= steps.rows[:, None])
        & (candidates.blocks >= steps.blocks[:, None])
        & (candidates.shared >= steps.shared[:, None])
    )
    taken = np.minimum(np.where(holds, time(candidates), np.inf), unshared_time[:, None])
    losses = (taken - ignored_time[:, None]) / (time(steps) - ignored_time)[:, None]
    useful = [i for i in choose(losses, budget) if (taken[:, i] < unshared_time).any()]
    return candidates.select(np.array(useful, np.int64))
