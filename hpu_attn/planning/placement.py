"""Where vLLM's blocks lie in the cache: displace and compact, so that the span stays short.

vLLM hands out its least recently used block, so those in use soon scatter over the whole cache. We
keep a permutation from its ids to physical blocks, and give a fresh id the lowest one not in use.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.planning.batch import Ints

# Holes are allowed up to this share of the blocks in use, on average rather than in every step:
# most are soon filled by new blocks, for free.
_HOLE_SHARE = 0.097
_PATIENCE = 150  # steps over which an allowance that was saved up may be spent


class Moves(NamedTuple):
    """Copies between physical blocks. Swaps come first, so any even run of them stands alone."""

    sources: Ints
    targets: Ints


_NO_MOVES = Moves(*np.zeros((2, 0), np.int64))


class BlockRemapping:
    """The physical block of each of the scheduler's block ids.

    Args:
        keep_freed: whether a freed block may be asked for again, as with prefix caching.
        threshold: more holes are closed at once, if they are also over half the blocks in use.
        spans: the bucket sizes, in order. Compacting is pointless unless it reaches a smaller one.
    """

    def __init__(
        self, num_blocks: int, keep_freed: bool, threshold: int, spans: Sequence[int] = ()
    ) -> None:
        self.physical = np.arange(num_blocks)  # by id
        self._occupant = np.arange(num_blocks)  # by physical block
        self._has_content = np.zeros(num_blocks, bool)  # by id
        self._live = np.zeros(num_blocks, bool)  # by physical block, as of the last step
        self._keep_freed, self._threshold, self._spans = keep_freed, threshold, spans
        self._allowance = 0.0  # in holes x steps

    def keep(self, ids: Ints) -> None:
        """These blocks may lie anywhere, as cached ones do. It needs `keep_freed`."""
        self._has_content[ids] = True

    def arrange(self, in_use: Ints, fresh: Ints) -> Moves:
        """Update `physical` for a step, and return the copies to make before it runs.

        `in_use` are the ids that any running request holds, repeats allowed. `fresh` are those of
        them that were just allocated, whose old content is void.
        """
        live = np.zeros(len(self.physical), bool)  # by physical block
        live[self.physical[in_use]] = True
        self._has_content[fresh] = False
        if not self._keep_freed:
            self._has_content &= live[self.physical]
        staying, count = live.copy(), int(np.count_nonzero(live))
        low_enough = self.physical[fresh] < count
        staying[self.physical[fresh]] = low_enough
        staying[self._span_to_keep(staying, count) :] = False
        lowest = np.zeros_like(live)
        lowest[(~staying).nonzero()[0][: count - np.count_nonzero(staying)]] = True
        leaving, entering = (live & ~staying & ~lowest).nonzero()[0], (lowest & ~live).nonzero()[0]
        moves = self._swap(leaving, entering)
        self._has_content[in_use], self._live = True, staying | lowest
        return moves

    def extend(self, fresh: Ints) -> Moves | None:
        """As `arrange`, when `fresh` join the last step's blocks. None if any of those moves."""
        live, physical, allowance = self._live.copy(), self.physical[fresh], self._allowance
        count = int(np.count_nonzero(live)) + len(fresh)
        if np.count_nonzero(live[physical]):
            return None
        live[physical] = low_enough = physical < count
        if np.count_nonzero(live[self._span_to_keep(live, count) :]):
            self._allowance = allowance
            return None
        moves, leaving = _NO_MOVES, np.sort(physical[~low_enough])
        if len(leaving):
            entering = (~live[:count]).nonzero()[0][: len(leaving)]
            self._has_content[fresh], live[entering] = False, True
            moves = self._swap(leaving, entering)
        self._has_content[fresh], self._live = True, live
        return moves

    def _span_to_keep(self, staying: np.ndarray, count: int) -> int:
        span = len(staying) - int(staying[::-1].argmax()) if staying.any() else 0
        # No bucket would be smaller, so these holes cost nothing.
        if self._spans and bisect_left(self._spans, span) <= bisect_left(self._spans, count):
            return span
        most_holes = max(self._threshold, count // 2)
        self._allowance = min(self._allowance + _HOLE_SHARE * count, _PATIENCE * most_holes)
        limit = count + int(self._allowance / _PATIENCE)
        if self._spans and span > limit:  # Stop at a bucket's edge, or the copies gain nothing.
            below = self._spans[: bisect_right(self._spans, limit)]
            limit = max([self._spans[bisect_left(self._spans, count)], *below])
        span = min(span, limit)
        self._allowance = max(0.0, self._allowance - max(0, span - count))
        return span

    def _swap(self, a: Ints, b: Ints) -> Moves:
        sources = np.array([a, b]).T
        targets = sources[:, ::-1]
        ids = self._occupant[sources]
        self.physical[ids], self._occupant[targets] = targets, ids
        copied = self._has_content[ids]
        order = (~(copied[:, 0] & copied[:, 1])).argsort(kind="stable")
        copied, sources = copied[order], sources[order]
        return Moves(sources[copied], sources[:, ::-1][copied])
