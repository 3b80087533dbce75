"""A search for the buckets that serve some samples in the least time."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Protocol, TypeVar, cast

import numpy as np

from hpu_attn.attention.buckets.optimiser import choose, sizes_up_to
from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.step_time import Shape

_ROUNDS = 4
_NEW_IN_A_ROUND = 400
_ROUND_SIZES = np.append(0, sizes_up_to(2**32, per_doubling=16))
_STRIDES = (-4, -2, -1, 1, 2, 4)  # from a bucket to its neighbours, in round sizes

_Shape = TypeVar("_Shape", bound=Shape)


class Problem(Protocol[_Shape]):
    """The samples of one phase."""

    def exact(self) -> Iterator[_Shape]:
        """Yield the shapes that hold a sample without padding."""

    def usable(self, shape: _Shape) -> _Shape | None:
        """Return the shape as a server would warm it, or None if it should not be a bucket."""

    def losses(self, shapes: Sequence[_Shape]) -> np.ndarray:
        """Return the weighted time of each case in each shape, as [cases, shapes]."""

    def total(self, least: np.ndarray) -> np.ndarray:
        """Return each set of buckets' total time, from its least losses as [sets, cases]."""


def search(problem: Problem[_Shape], budget: int, required: Sequence[_Shape]) -> list[_Shape]:
    """Find at most `budget` buckets, beginning with the `required` ones.

    Each round chooses among the last round's buckets, their neighbours, and some exact shapes.
    """
    random = np.random.default_rng(0)
    exact = list(dict.fromkeys(_rounded(shape) for shape in problem.exact()))
    chosen = list(required)
    for _ in range(_ROUNDS):
        proposed = [exact[i] for i in random.permutation(len(exact))[:_NEW_IN_A_ROUND]]
        for shape in chosen[len(required) :]:
            proposed += _neighbours(shape)
        usable = [shape for shape in map(problem.usable, proposed) if shape]
        candidates = list(dict.fromkeys(chosen + usable))
        picks = choose(
            problem.losses(candidates),
            budget,
            required=range(len(required)),
            start=range(len(required), len(chosen)),
            total_of=problem.total,
        )
        chosen = [candidates[i] for i in picks]
    return chosen


def _rounded(shape: _Shape, strides: Ints | int = 0) -> _Shape:
    """Each size goes up to a round one, and then on by its stride. Zero stays zero."""
    sizes = np.array(astuple(shape))
    places = np.maximum(_ROUND_SIZES.searchsorted(sizes) + strides, 1)
    rounded = np.where(sizes > 0, _ROUND_SIZES[places], 0)
    return cast(_Shape, type(shape)(*rounded.tolist()))


def _neighbours(shape: _Shape) -> Iterator[_Shape]:
    """Yield the shape with all its sizes above 1 changed, and then with each size changed alone."""
    sizes = np.array(astuple(shape))
    masks = [sizes > 1]
    masks += [np.arange(len(sizes)) == axis for axis in np.flatnonzero(sizes)]
    for mask in masks:
        for stride in _STRIDES:
            yield _rounded(shape, mask * stride)
