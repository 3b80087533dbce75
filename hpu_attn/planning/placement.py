"""Where vLLM's blocks lie in the cache: displace and compact, so that the span stays short.

vLLM hands out its least recently used block, so those in use soon scatter over the whole cache. We
keep a permutation from its ids to places, and put each fresh block in the lowest place not in use.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.planning.batch import Ints


class Moves(NamedTuple):
    """Copies between places. Swaps come first, in pairs, so any even run of them stands alone."""

    sources: Ints
    targets: Ints


class Placement:
    """
    Args:
        keep_freed: whether a freed block may be asked for again, as with prefix caching.
        threshold: so many holes in the span are never left, nor more than an eighth of its blocks.
        spans: the bucket sizes, in order. Compacting is pointless unless it reaches a smaller one.
    """

    def __init__(
        self, num_blocks: int, keep_freed: bool, threshold: int, spans: Sequence[int] = ()
    ) -> None:
        self.place = np.arange(num_blocks)  # by id
        self._occupant = np.arange(num_blocks)  # by place
        self._has_content = np.zeros(num_blocks, bool)  # by id
        self._keep_freed, self._threshold, self._spans = keep_freed, threshold, spans

    def arrange(self, in_use: Ints, fresh: Ints) -> Moves:
        """Update `place` for a step, and return the copies to make before it runs.

        `in_use` are the ids that any running request holds, repeats allowed. `fresh` are those of
        them that were just allocated, whose old content is void.
        """
        live = np.zeros(len(self.place), bool)  # by place
        live[self.place[in_use]] = True
        self._has_content[fresh] = False
        if not self._keep_freed:
            self._has_content &= live[self.place]
        staying = live.copy()
        staying[self.place[fresh]] = False
        count = int(np.count_nonzero(live))
        staying[self._span_to_keep(staying, count) :] = False
        lowest = np.zeros_like(live)
        lowest[(~staying).nonzero()[0][: count - np.count_nonzero(staying)]] = True
        leaving, entering = (live & ~staying & ~lowest).nonzero()[0], (lowest & ~live).nonzero()[0]
        moves = self._swap(leaving, entering)
        self._has_content[in_use] = True
        return moves

    def _span_to_keep(self, staying: np.ndarray, count: int) -> int:
        span = len(staying) - int(staying[::-1].argmax()) if staying.any() else 0
        # Stop at the limit instead of closing every hole: new blocks close the rest for free.
        limit = count + min(self._threshold, count // 8)
        if self._spans and bisect_left(self._spans, span) <= bisect_left(self._spans, count):
            return span
        if self._spans and span > limit:
            return min(limit, self._spans[bisect_left(self._spans, count)])
        return min(span, limit)

    def _swap(self, a: Ints, b: Ints) -> Moves:
        sources, targets = np.stack([a, b], 1), np.stack([b, a], 1)
        ids = self._occupant[sources]
        self.place[ids], self._occupant[targets] = targets, ids
        copied = self._has_content[ids]
        order = np.argsort(~copied.all(1), kind="stable")
        return Moves(sources[order][copied[order]], targets[order][copied[order]])
