"""A search for the buckets that serve some samples in the least time."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Protocol

import numpy as np

from hpu_attn.attention.buckets.optimiser import choose, sizes_up_to
from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.step_time import Shape

_ROUNDS, _NEW_IN_A_ROUND = 4, 400
_SIZES = np.append(0, sizes_up_to(2**32, 16))
_STRIDES = (-4, -2, -1, 1, 2, 4)


class Problem(Protocol):
    """The samples of one phase."""

    def exact(self) -> Iterator[Shape]:
        """Shapes that hold a sample without padding."""

    def usable(self, shape: Shape) -> Shape | None:
        """The shape as a server would warm it, or None if it should not be a bucket."""

    def losses(self, shapes: Sequence[Shape]) -> np.ndarray:
        """[cases, shapes]: the weighted time of each case in each shape."""

    def total(self, least: np.ndarray) -> np.ndarray:
        """[sets]: the time of all samples, from [sets, cases], each set's least losses."""


def search(problem: Problem, budget: int, required: Sequence[Shape]) -> list[Shape]:
    """At most `budget` buckets, beginning with the `required` ones.

    Each round chooses among the last round's buckets, their neighbours, and some exact shapes.
    """
    random, chosen = np.random.default_rng(0), list(required)
    exact = [*dict.fromkeys(map(_rounded, problem.exact()))]
    for _ in range(_ROUNDS):
        new = [exact[i] for i in random.permutation(len(exact))[:_NEW_IN_A_ROUND]]
        near = [x for shape in chosen[len(required) :] for x in _neighbours(shape)]
        candidates = [*dict.fromkeys([*chosen, *filter(None, map(problem.usable, new + near))])]
        losses, kept, start = problem.losses(candidates), len(required), len(chosen)
        picks = choose(losses, budget, range(kept), range(kept, start), problem.total)
        chosen = [candidates[i] for i in picks]
    return chosen


def _rounded(shape: Shape, strides: Ints | int = 0) -> Shape:
    """Each size goes up to a round one, and then on by its stride. Zero stays zero."""
    sizes = np.array(astuple(shape))
    places = np.maximum(_SIZES.searchsorted(sizes) + strides, 1)
    return type(shape)(*(_SIZES[places] * (sizes > 0)).tolist())


def _neighbours(shape: Shape) -> Iterator[Shape]:
    """With one size changed, or with all those above 1."""
    sizes = np.array(astuple(shape))
    for axes in (sizes > 1, *np.eye(len(sizes), dtype=bool)[sizes > 0]):
        yield from (_rounded(shape, axes * stride) for stride in _STRIDES)
