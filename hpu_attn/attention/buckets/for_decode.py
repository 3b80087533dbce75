"""The decode buckets of one path.

The planner pads a step to the cheapest bucket that holds it, and splits one that none holds. So a
path covers every step once it has a bucket for the longest single sequence.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.optimiser import UNSERVED, choose, sizes_up_to
from hpu_attn.attention.buckets.traffic import decode_steps
from hpu_attn.attention.planning.batch import Ints, blocks_in_window, ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.step_time import decode_time

Size = tuple[int, int]  # (rows, blocks)
_FEW_BLOCKS = 32
# The smallest bucket, which a budget that is large enough keeps for a lone request.
_LONE_ROWS = 4
_LONE_BLOCKS = 16
_LEAST_BUDGET_FOR_LONE = 8


@dataclass(frozen=True)
class Family:
    """Buckets that slice the same share of their blocks, and gather the rest."""

    sliced_eighths: int
    queries: int = 1  # in each row

    def shape(self, rows: int, blocks: int, shared: int = 0) -> DecodeShape:
        sliced = ceil_div(blocks * self.sliced_eighths, 8)
        return DecodeShape(rows, sliced, blocks - sliced, self.queries, shared)

    def time(self, limits: Limits, rows: Ints, blocks: Ints) -> np.ndarray:
        """The modelled time of buckets of these sizes.

        Cache groups with a narrower window gather it for each row, even for a row of padding.
        """
        size = limits.block_size
        widest_share = 1 - sum(share for _, share in limits.narrower_groups)
        sliced = widest_share * blocks * self.sliced_eighths / 8
        gathered = widest_share * blocks - sliced
        for window, share in limits.narrower_groups:
            seen = rows * blocks_in_window(window, self.queries, size) if window else blocks
            gathered = gathered + share * np.minimum(seen, blocks)
        tokens = rows * self.queries
        return np.asarray(decode_time(tokens, sliced * size, gathered * size, self.queries))

    def most_blocks(self, limits: Limits, rows: int) -> int:
        """A slice may have to reach the end of the cache, however few blocks are in use."""
        return limits.num_blocks if self.sliced_eighths >= 7 else limits.decode_blocks(rows)


GATHER = Family(sliced_eighths=0)
SLICE = Family(sliced_eighths=8)
# For the contiguous path, where all readers of a shared block but one have to gather it.
LIGHT_SHARING = Family(sliced_eighths=7)
HEAVY_SHARING = Family(sliced_eighths=1)


def of_sizes(limits: Limits, family: Family, sizes: Iterable[Size]) -> list[DecodeShape]:
    """Cut the sizes down to what can occur, and add one for the longest sequence if none is."""
    limits = limits.in_rows(family.queries)
    kept = []
    for rows, blocks in sizes:
        rows = min(rows, limits.decode_tokens)
        blocks = min(max(blocks, 1), family.most_blocks(limits, rows))
        kept.append((rows, blocks))
    needed = family.most_blocks(limits, 1)
    if all(blocks < needed for _, blocks in kept):
        most_rows = max(rows for rows, _ in kept)
        kept.append((most_rows, needed))
    return [family.shape(rows, blocks) for rows, blocks in kept]


@lru_cache
def cheapest(limits: Limits, family: Family, budget: int) -> list[DecodeShape]:
    """Choose the `budget` buckets that slow steps down least, for traffic at every scale."""
    grid = _grid(limits.in_rows(family.queries), family)
    count = len(grid.rows)
    # The matrices are [steps, candidates], where a step is the least one of a candidate.
    exact_time = family.time(limits, grid.least_rows, grid.least_blocks)
    slowdown = family.time(limits, grid.rows, grid.blocks) / exact_time[:, None]
    # Padding of blocks counts a little by itself, since attention is a larger share of some models.
    # It counts more with drafts, each of which adds to the bytes of a block of padding.
    padding = (grid.blocks + _FEW_BLOCKS) / (grid.least_blocks[:, None] + _FEW_BLOCKS)
    weight = grid.likelihood[:, None] + 0.1 / count
    mean_loss = weight * (slowdown + 0.1 * family.queries**2 * padding)
    worst_loss = np.minimum(slowdown / 1.3, 2) ** 16 * (0.3 / count)  # however rare the step
    holds = (grid.rows >= grid.rows[:, None]) & (grid.blocks >= grid.blocks[:, None])
    losses = np.where(holds, mean_loss + worst_loss, UNSERVED)
    required = {count - 1}
    if budget >= _LEAST_BUDGET_FOR_LONE:
        required.add(0)
    chosen = choose(losses, budget, sorted(required))
    return of_sizes(limits, family, [(int(grid.rows[i]), int(grid.blocks[i])) for i in chosen])


def doubling(limits: Limits, family: Family, budget: int) -> list[DecodeShape]:
    """Make a coarse ladder down from the largest step, for sequences of several blocks each."""
    in_rows = limits.in_rows(family.queries)
    most_blocks = family.most_blocks(in_rows, in_rows.decode_tokens)
    ladder = sizes_up_to(most_blocks, per_doubling=1)[-budget:].tolist()
    return of_sizes(limits, family, [(max(_LONE_ROWS, blocks // 8), blocks) for blocks in ladder])


class _Grid(NamedTuple):
    """The candidates for buckets, smallest first. Each array has a number for each."""

    rows: Ints
    blocks: Ints
    least_rows: Ints  # of a step that rounds up to the candidate
    least_blocks: Ints
    likelihood: np.ndarray  # that a step does


def _grid(limits: Limits, family: Family) -> _Grid:
    most_blocks = family.most_blocks(limits, limits.decode_tokens)
    row_axis = sizes_up_to(limits.decode_tokens, per_doubling=4, least=_LONE_ROWS)
    block_axis = sizes_up_to(most_blocks, per_doubling=8, least=_LONE_BLOCKS)
    rows, blocks = _all_pairs(row_axis, block_axis)
    least_rows, least_blocks = _all_pairs(_just_above_last(row_axis), _just_above_last(block_axis))
    steps = decode_steps(limits, count=20000, seed=1)
    candidate_of_step = block_axis.searchsorted(steps.blocks) * len(row_axis)
    candidate_of_step += row_axis.searchsorted(steps.tokens)
    likelihood = np.bincount(candidate_of_step, minlength=len(rows)) / len(candidate_of_step)
    possible = blocks >= np.minimum(least_rows, most_blocks)
    return _Grid(
        rows=rows[possible],
        blocks=blocks[possible],
        least_rows=least_rows[possible],
        least_blocks=least_blocks[possible],
        likelihood=likelihood[possible],
    )


def _all_pairs(row_axis: Ints, block_axis: Ints) -> tuple[Ints, Ints]:
    return np.tile(row_axis, len(block_axis)), block_axis.repeat(len(row_axis))


def _just_above_last(sizes: Ints) -> Ints:
    """For each of these rising sizes, the least number that rounds up to it."""
    return np.append(0, sizes[:-1]) + 1
