"""Decides where vLLM's blocks lie in the cache, so that the contiguous path's slice stays short.

vLLM hands out its least recently used block, so those in use soon scatter over the whole cache. We
keep a permutation from its ids to physical blocks, and give a fresh id the lowest one not in use.
The span is the cache's first blocks, up to the highest in use. A hole is a block of the span that
is not in use. When there are too many holes, the highest blocks move down into them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.planning.batch import Ints, Mask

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


_NO_MOVES = Moves(np.zeros(0, np.int64), np.zeros(0, np.int64))


class BlockRemapping:
    """Maps each of the scheduler's block ids to a physical block.

    Args:
        keep_freed: whether a freed block may be asked for again, as with prefix caching.
        threshold: more holes are closed at once, if they are also over half the blocks in use.
        spans: the bucket sizes, in order. Compacting is pointless unless it reaches a smaller one.
    """

    def __init__(
        self, num_blocks: int, keep_freed: bool, threshold: int, spans: Sequence[int] = ()
    ) -> None:
        self.physical = np.arange(num_blocks)  # by id
        self._has_content = np.zeros(num_blocks, bool)  # by id
        self._id_at = np.arange(num_blocks)  # by physical block
        self._live = np.zeros(num_blocks, bool)  # by physical block: in use in the last step
        self._keep_freed = keep_freed
        self._threshold = threshold
        self._allowance = 0.0  # in holes x steps

        self._has_buckets = bool(spans)
        self._padded_span = np.arange(num_blocks + 1)  # by span: the size of the bucket for it
        if spans:
            bucket_sizes = np.array([*spans, num_blocks])
            self._padded_span = bucket_sizes[np.searchsorted(spans, self._padded_span)]

    def keep(self, ids: Ints) -> None:
        """Keep these blocks' content as that of cached ones, anywhere. It needs `keep_freed`."""
        self._has_content[ids] = True

    def arrange(self, in_use: Ints, fresh: Ints) -> Moves:
        """Update `physical` for a step, and return the copies to make before it runs.

        `in_use` are the ids that any running request holds, repeats allowed. `fresh` are those of
        them that were just allocated, whose old content is void.
        """
        # Every mask here is by physical block.
        live = np.zeros(len(self.physical), bool)
        live[self.physical[in_use]] = True
        num_live = int(np.count_nonzero(live))
        self._has_content[fresh] = False
        if not self._keep_freed:
            self._has_content &= live[self.physical]

        # A fresh block moves for free, so it stays only if it lies low enough already.
        staying = live.copy()
        fresh_blocks = self.physical[fresh]
        staying[fresh_blocks] = fresh_blocks < num_live
        span = self._span_to_keep(staying, num_live)
        staying[span:] = False

        # The others get the lowest blocks that are left.
        num_placed = num_live - np.count_nonzero(staying)
        destinations = np.zeros_like(live)
        destinations[(~staying).nonzero()[0][:num_placed]] = True
        leaving = (live & ~staying & ~destinations).nonzero()[0]
        entering = (destinations & ~live).nonzero()[0]
        moves = self._compact(leaving, entering, taken=live | destinations)

        self._has_content[in_use] = True
        self._live = staying | destinations
        return moves

    def extend(self, fresh: Ints) -> Moves | None:
        """Do what `arrange` would, for a step that only adds `fresh` to the last one's blocks.

        If one of the last step's blocks would have to move, nothing changes and the result is None.
        """
        fresh_blocks = self.physical[fresh]
        if np.count_nonzero(self._live[fresh_blocks]):
            return None
        live = self._live.copy()
        num_live = int(np.count_nonzero(live)) + len(fresh)
        is_low_enough = fresh_blocks < num_live
        live[fresh_blocks] = is_low_enough

        allowance = self._allowance
        span = self._span_to_keep(live, num_live)
        if np.count_nonzero(live[span:]):
            self._allowance = allowance
            return None

        moves = _NO_MOVES
        leaving = np.sort(fresh_blocks[~is_low_enough])
        if len(leaving):
            entering = (~live[:num_live]).nonzero()[0][: len(leaving)]
            live[entering] = True
            self._has_content[fresh] = False
            moves = self._swap(leaving, entering)
        self._has_content[fresh] = True
        self._live = live
        return moves

    def _span_to_keep(self, staying: Mask, num_live: int) -> int:
        """Return the span beyond which `staying` blocks move down, and pay for its holes."""
        # `spans[n]` is what is left if the n highest blocks move. The last has no holes.
        spans = staying[num_live:].nonzero()[0][::-1] + (num_live + 1)
        spans = np.append(spans, num_live)
        if self._has_buckets and self._padded_span[spans[0]] == self._padded_span[num_live]:
            return int(spans[0])  # No bucket would be smaller, so these holes cost nothing.

        max_holes = max(self._threshold, num_live // 2)
        self._allowance = min(self._allowance + _HOLE_SHARE * num_live, _PATIENCE * max_holes)
        allowed_holes = self._allowance / _PATIENCE
        holes = self._padded_span[spans] - num_live
        # New blocks fill the lowest holes first, so the n-th hole lasts about n times as long as
        # the first. Holes are priced so that the last one allowed is just worth a move.
        num_moves = np.arange(len(spans))
        costs = 2 * allowed_holes * num_moves + holes**2
        is_allowed = holes <= max(allowed_holes, holes[-1])
        span = int(spans[np.where(is_allowed, costs, np.inf).argmin()])
        self._allowance = max(0.0, self._allowance - (span - num_live))
        return span

    def _compact(self, leaving: Ints, entering: Ints, taken: Mask) -> Moves:
        """Move each of `leaving` to its block in `entering`, and save what was cached there.

        A cached block goes to an empty one far away, while there is any. In the block that was just
        vacated it would soon be in the way again.
        """
        both_filled = self._is_filled(leaving) & self._is_filled(entering)
        conflicts = both_filled.nonzero()[0]
        if conflicts.size == 0:
            return self._swap(leaving, entering)

        empty = (~(self._has_content[self._id_at] | taken)).nonzero()[0]
        far_away = empty[empty > leaving[conflicts[-1]]][::-1][: len(conflicts)]
        rerouted = conflicts[: len(far_away)]
        direct = self._swap(np.delete(leaving, rerouted), np.delete(entering, rerouted))
        cleared = self._swap(entering[rerouted], far_away)
        moved_down = self._swap(leaving[rerouted], entering[rerouted])
        return Moves(
            sources=np.concatenate([direct.sources, cleared.sources, moved_down.sources]),
            targets=np.concatenate([direct.targets, cleared.targets, moved_down.targets]),
        )

    def _is_filled(self, blocks: Ints) -> Mask:
        return self._has_content[self._id_at[blocks]]

    def _swap(self, blocks: Ints, other_blocks: Ints) -> Moves:
        """Exchange the ids of each pair of physical blocks, and copy those that have content."""
        sources = np.array([blocks, other_blocks]).T  # [pairs, 2]
        targets = sources[:, ::-1]
        ids = self._id_at[sources]
        self.physical[ids] = targets
        self._id_at[targets] = ids

        is_copied = self._has_content[ids]
        is_one_way = ~(is_copied[:, 0] & is_copied[:, 1])
        swaps_first = is_one_way.argsort(kind="stable")
        is_copied = is_copied[swaps_first]
        sources = sources[swaps_first]
        targets = sources[:, ::-1]
        return Moves(sources[is_copied], targets[is_copied])
