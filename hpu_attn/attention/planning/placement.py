"""Where vLLM's blocks lie in the cache: displace and compact, so that the span stays short.

vLLM hands out its least recently used block, so those in use soon scatter over the whole cache. We
keep a permutation from its ids to physical blocks, and give a fresh id the lowest one not in use.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.planning.batch import Ints

# Holes are allowed up to this share of the blocks in use, on average rather than in every step:
# most are soon filled by new blocks, for free.
_HOLE_SHARE = 0.099
_PATIENCE = 100  # steps over which an allowance that was saved up may be spent


class Moves(NamedTuple):
    """Copies between physical blocks. They may be cut into runs of any even length.

    Swaps come first, and any other block is read before it is overwritten.
    """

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
        self._keep_freed, self._threshold, self._bucketed = keep_freed, threshold, bool(spans)
        # By the length of a span: that of the bucket that reads it.
        lengths, sizes = np.arange(num_blocks + 1), np.array([*spans, num_blocks])
        self._padded = sizes[np.searchsorted(spans, lengths)] if spans else lengths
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
        moves = self._compact(leaving, entering, live | lowest)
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
        """The span beyond which the `staying` blocks move down, when `count` are in use."""
        ends = staying[count:].nonzero()[0][::-1] + (count + 1)
        ends = np.append(ends, count)  # by how many of the highest blocks move
        if self._bucketed and self._padded[ends[0]] == self._padded[count]:
            return int(ends[0])  # No bucket would be smaller, so these holes cost nothing.
        most_holes = max(self._threshold, count // 2)
        self._allowance = min(self._allowance + _HOLE_SHARE * count, _PATIENCE * most_holes)
        # New blocks fill the lowest holes first, so the n-th hole lasts about n times as long as
        # the first. Holes are priced so that the last one allowed is just worth a move.
        allowed, holes = self._allowance / _PATIENCE, self._padded[ends] - count
        costs = 2 * allowed * np.arange(len(ends)) + holes**2
        end = int(ends[np.where(holes <= max(allowed, holes[-1]), costs, np.inf).argmin()])
        self._allowance = max(0.0, self._allowance - (end - count))
        return end

    def _compact(self, leaving: Ints, entering: Ints, taken: np.ndarray) -> Moves:
        """As `_swap`, but a cached block goes to an empty one far away while there is any.

        In the block that was just vacated it would soon be in the way again.
        """
        filled = self._has_content[self._occupant[np.array([leaving, entering])]]
        if not (swaps := filled.all(0).nonzero()[0]).size:
            return self._swap(leaving, entering)
        empty = (~(self._has_content[self._occupant] | taken)).nonzero()[0]
        far = empty[empty > leaving[swaps[-1]]][::-1][: len(swaps)]
        routed = swaps[: len(far)]
        moves = [
            self._swap(np.delete(leaving, routed), np.delete(entering, routed)),
            self._swap(entering[routed], far),
            self._swap(leaving[routed], entering[routed]),
        ]
        return Moves(*np.concatenate(moves, 1))

    def _swap(self, a: Ints, b: Ints) -> Moves:
        sources = np.array([a, b]).T
        targets = sources[:, ::-1]
        ids = self._occupant[sources]
        self.physical[ids], self._occupant[targets] = targets, ids
        copied = self._has_content[ids]
        order = (~(copied[:, 0] & copied[:, 1])).argsort(kind="stable")
        copied, sources = copied[order], sources[order]
        return Moves(sources[copied], sources[:, ::-1][copied])
