"""A search for the buckets that serve some steps in the least time.

Buckets are searched as `Sizes`, so that thousands are weighed at once.
"""

from abc import ABC, abstractmethod

import numpy as np

from hpu_attn.attention.buckets.fitting.optimiser import choose
from hpu_attn.attention.planning.batch import Ints

Sizes = Ints  # [buckets, fields]

_ROUNDS = 12
_NEW_FOR_EACH_BUCKET = 6  # candidates that a round draws from the cases
_NEIGHBOURS = 12  # that a round tries of each bucket
_PER_DOUBLING = 16
_ROUND_SIZES = np.unique(
    np.outer(1 << np.arange(32), np.arange(_PER_DOUBLING, 2 * _PER_DOUBLING)) // _PER_DOUBLING
)
# From a bucket to a neighbour, in round sizes.
_STRIDES = np.array([-16, -8, -4, -2, -1, 1, 2, 4, 8, 16])


class Problem(ABC):
    """Some cases, such as the decodes of steps. Each array has a number for each case."""

    weights: np.ndarray
    least_times: np.ndarray  # without any padding
    step_times: np.ndarray  # likewise, of the whole step that the case belongs to
    other_times: np.ndarray  # if no bucket of this search serves the case

    @abstractmethod
    def exact(self) -> Sizes:
        """Give buckets that hold a case without padding."""

    @abstractmethod
    def usable(self, sizes: Sizes) -> Sizes:
        """Give these buckets as a server would warm them, without those that it should not."""

    @abstractmethod
    def times(self, sizes: Sizes) -> np.ndarray:
        """Give [cases, buckets]: the time of each case in each, or infinity if it does not fit."""

    def losses(self, times: np.ndarray) -> np.ndarray:
        """The square makes a rare step that would be very slow worth a bucket."""
        excess = (times - self.least_times[:, None]).astype(np.float32)
        excess *= (1 / self.step_times[:, None]).astype(np.float32)
        np.maximum(excess, 0, out=excess)
        excess *= 1 + excess
        excess *= self.weights[:, None].astype(np.float32)
        return excess


def search(problem: Problem, budget: int) -> Sizes:
    """Find at most `budget` buckets.

    Each round chooses among the last round's buckets, their neighbours, and some that are a little
    larger than a case.
    """
    exact = problem.exact()
    chosen = exact[:0]
    if budget <= 0 or len(exact) == 0:
        return chosen
    random = np.random.default_rng(0)
    otherwise = problem.losses(problem.other_times[:, None])[:, 0]
    for number in range(_ROUNDS):
        count = _NEW_FOR_EACH_BUCKET * (budget + 10) * (1 if number else 3)
        drawn = exact[random.integers(len(exact), size=count)]
        headroom = random.integers(_PER_DOUBLING * 3 // 2, size=(count, 1))
        proposed = [
            _rounded(drawn, random.integers(headroom + 1, size=drawn.shape)),
            _neighbours(chosen, random),
        ]
        candidates = np.vstack([chosen, np.unique(problem.usable(np.vstack(proposed)), axis=0)])
        if len(candidates):
            losses = problem.losses(problem.times(candidates))
            chosen = candidates[choose(losses, otherwise, budget, start=range(len(chosen)))]
    return np.unique(chosen, axis=0)


def _rounded(sizes: Sizes, strides: Ints) -> Sizes:
    """Each size goes up to a round one, and then on by its stride. Zero stays zero."""
    places = np.maximum(_ROUND_SIZES.searchsorted(sizes) + strides, 0)
    return np.where(sizes > 0, _ROUND_SIZES[places], 0)


def _neighbours(sizes: Sizes, random: np.random.Generator) -> Sizes:
    """Change some of each bucket's sizes, in several ways."""
    sizes = sizes.repeat(_NEIGHBOURS, axis=0)
    changes = random.random(sizes.shape) < 0.35
    return _rounded(sizes, random.choice(_STRIDES, sizes.shape) * changes)
