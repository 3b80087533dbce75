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
        self._keep_freed, self._threshold, self._spans = keep_freed, threshold, spans
        self._allowance = 0.0  # in holes x steps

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
        staying[self.physical[fresh]] = (
            self.physical[fresh] < count
        )  # Those are low enough already.
        staying[self._span_to_keep(staying, count) :] = False
        lowest = np.zeros_like(live)
        lowest[(~staying).nonzero()[0][: count - np.count_nonzero(staying)]] = True
        leaving, entering = (live & ~staying & ~lowest).nonzero()[0], (lowest & ~live).nonzero()[0]
        moves = self._swap(leaving, entering)
        self._has_content[in_use] = True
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
        sources, targets = np.stack([a, b], 1), np.stack([b, a], 1)
        ids = self._occupant[sources]
        self.physical[ids], self._occupant[targets] = targets, ids
        copied = self._has_content[ids]
        order = np.argsort(~copied.all(1), kind="stable")
        return Moves(sources[order][copied[order]], targets[order][copied[order]])
