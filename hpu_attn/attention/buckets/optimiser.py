"""Picks the few buckets that serve a sample of steps best, among many candidates."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from hpu_attn.attention.planning.batch import Ints

UNSERVED = 1e12  # the loss of a step that a candidate cannot hold
_MOST_ROUNDS = 4


def sizes_up_to(top: int, per_doubling: int, least: int = 1) -> Ints:
    """List round sizes from `least` to `top`. `per_doubling` is a power of two."""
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
    """Choose at most `budget` columns of `losses` [steps, candidates] whose row minima sum low.

    It adds the most useful candidate until the budget is spent. Then it replaces one at a time,
    until that gains nothing. It begins with the `required` columns, which stay, and those of
    `start`. `total_of` takes the place of the sum, for minima as [candidates, steps].
    """
    by_candidate = np.ascontiguousarray(losses.T, np.float32)
    chosen = [*required, *start]

    def best_beside(others: list[int]) -> tuple[int, float]:
        """The candidate that adds most to these, and the total with it."""
        floor = by_candidate[others].min(0, initial=math.inf)
        totals = total_of(np.minimum(by_candidate, floor))
        return int(totals.argmin()), float(totals.min())

    total = math.inf
    if start:
        minima = by_candidate[chosen].min(0, keepdims=True)
        total = float(total_of(minima)[0])
    while len(chosen) < budget:
        candidate, new_total = best_beside(chosen)
        if new_total >= total or candidate in chosen:
            break
        chosen.append(candidate)
        total = new_total
    for _ in range(_MOST_ROUNDS):
        before = total
        for i in range(len(required), len(chosen)):
            candidate, new_total = best_beside(chosen[:i] + chosen[i + 1 :])
            if new_total < total:
                chosen[i] = candidate
                total = new_total
        if total == before:
            break
    return chosen
