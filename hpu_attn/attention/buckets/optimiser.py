"""Picks the few buckets that serve a sample of steps best, among many candidates."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from hpu_attn.attention.planning.batch import Ints

UNSERVED = 1e12  # the loss of a step that a candidate cannot hold
_MOST_ROUNDS = 4


def sizes_up_to(top: int, per_doubling: int, least: int = 1) -> Ints:
    """Round sizes from `least` to `top`, with `per_doubling` (a power of two) in each doubling."""
    doublings = 1 << np.arange(top.bit_length())
    sizes = np.outer(doublings, np.arange(per_doubling, 2 * per_doubling)) // per_doubling
    return np.union1d(sizes[(sizes >= least) & (sizes < top)], top)


def choose(
    losses: np.ndarray,
    budget: int,
    required: Sequence[int] = (),
    start: Sequence[int] = (),
    total_of: Callable[[np.ndarray], np.ndarray] = lambda minima: minima.sum(1),
) -> list[int]:
    """At most `budget` columns of `losses` [steps, candidates], so that the rows' minima sum low.

    It adds the most useful candidate until the budget is spent. Then it replaces one at a time,
    until that gains nothing. It begins with the `required` columns, which stay, and those of
    `start`. `total_of` takes the place of the sum, for minima as [candidates, steps].
    """
    by_candidate, chosen = np.ascontiguousarray(losses.T, np.float32), [*required, *start]

    def best_beside(others: list[int]) -> tuple[int, float]:
        floor = by_candidate[others].min(0, initial=math.inf)
        totals = total_of(np.minimum(by_candidate, floor))
        return int(totals.argmin()), float(totals.min())

    total = float(total_of(by_candidate[chosen].min(0)[None])[0]) if start else math.inf
    while len(chosen) < budget:
        candidate, lower = best_beside(chosen)
        if lower >= total or candidate in chosen:
            break
        chosen, total = [*chosen, candidate], lower
    for _ in range(_MOST_ROUNDS):
        before = total
        for i in range(len(required), len(chosen)):
            candidate, lower = best_beside(chosen[:i] + chosen[i + 1 :])
            if lower < total:
                chosen[i], total = candidate, lower
        if total == before:
            break
    return chosen
