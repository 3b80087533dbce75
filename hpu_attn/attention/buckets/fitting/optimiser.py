"""Picks the few candidates that serve some cases best."""

from collections.abc import Sequence

import numpy as np

_MOST_ROUNDS = 3
_LEAST_GAIN = 1e-5  # of a replacement, as a share. Less may be an error of rounding.


def choose(
    losses: np.ndarray, otherwise: np.ndarray, budget: int, start: Sequence[int] = ()
) -> list[int]:
    """Choose at most `budget` columns of `losses` [cases, candidates] whose row minima sum low.

    No case loses more than it does `otherwise`. Beginning with the columns of `start`, the most
    useful one is added until the budget is spent. Then one at a time is replaced, while that gains.
    """
    chosen = list(start)
    gains = _Gains(losses, otherwise)
    gains.beside(chosen)
    while len(chosen) < budget:
        best = int(gains.by_candidate.argmax())
        if not (losses[:, best] < gains.least).any():
            break
        chosen.append(best)
        gains.beside(chosen)
    for _ in range(_MOST_ROUNDS):
        before = list(chosen)
        for i, candidate in enumerate(before):
            gains.beside(chosen[:i] + chosen[i + 1 :])
            best = int(gains.by_candidate.argmax())
            is_better = gains.by_candidate[best] > gains.by_candidate[candidate] * (1 + _LEAST_GAIN)
            if is_better and best not in chosen:
                chosen[i] = best
        if chosen == before:
            break
    return chosen


class _Gains:
    """What each candidate would add to those that are chosen.

    One more or one fewer changes only a few cases, so only their shares are worked out again.
    """

    def __init__(self, losses: np.ndarray, otherwise: np.ndarray) -> None:
        self._losses = losses
        self._by_column = np.ascontiguousarray(losses.T)
        self._otherwise = otherwise
        self.least = np.zeros_like(otherwise)  # No loss is below that, so nothing gains yet.
        self.by_candidate = np.zeros(losses.shape[1])

    def beside(self, chosen: list[int]) -> None:
        least = np.minimum(self._otherwise, self._by_column[chosen].min(0, initial=np.inf))
        changed = np.flatnonzero(least != self.least)
        losses = self._losses[changed]
        now = np.maximum(least[changed, None] - losses, 0)
        now -= np.maximum(self.least[changed, None] - losses, 0)
        self.by_candidate += now.sum(0, dtype=np.float64)
        self.least = least
