"""Keeps track of what a draft model has yet to compute. This is all work of the host.

A draft model rests while nothing is drafted, and the KV pool holds none of its layers. Its K and V
follow from the tokens alone, so it computes what it lacks when it is needed again.
"""

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Mask, ceil_div
from hpu_attn.engine.drafting.passes import step_of_drafter
from hpu_attn.engine.requests import Request, ScheduledStep
from hpu_attn.engine.step import Step


class CatchUp:
    """`table` is the block table that holds the draft model's layers."""

    def __init__(self, table: int, limits: Limits) -> None:
        self._table = table
        self._block_size = limits.block_size
        self._most_tokens = limits.max_num_batched_tokens
        self._is_whole = np.zeros(limits.num_blocks, bool)  # by the scheduler's block ids
        self._num_computed = np.zeros(limits.max_num_seqs, np.int64)  # by row, and for certain

    def admit(self, request: Request) -> None:
        self._num_computed[request.row] = 0

    def forget_fresh_blocks(self, step: Step) -> None:
        fresh = [block_ids[self._table] for block_ids in step.added_blocks.values()]
        fresh += [block_ids[self._table] for block_ids in step.loaded_blocks.values()]
        for id, block_ids in step.block_tables.items():
            cached_tokens = int(step.num_computed_tokens[step.request_ids.index(id)])
            fresh.append(block_ids[self._table][ceil_div(cached_tokens, self._block_size) :])
        for blocks in fresh:
            self._is_whole[[block for block in blocks if block >= 0]] = False

    def plan(
        self, scheduled: ScheduledStep, has_drafted: Mask
    ) -> tuple[ScheduledStep | None, Mask]:
        """Give one pass of the draft model, and the requests that may draft after it.

        `has_drafted` marks those that did in their last step, and so lack nothing. A drafting pass
        computes a request's last two tokens itself.
        """
        stops = scheduled.step.seq_lens - 1
        # Tokens from here on may turn out to be rejected drafts.
        certain = stops - scheduled.most_lags - scheduled.num_drafts
        is_ready = has_drafted.copy()
        room = self._most_tokens
        chunks = []
        for i, request in enumerate(scheduled.requests):
            stop = int(stops[i])
            if not has_drafted[i]:
                start = min(self._first_missing(request), stop)
                count = min(stop - start, room)
                room -= count
                is_ready[i] = start + count == stop
                stop = start + count
                if count:
                    chunks.append((i, start, count))
            self._note_computed(request, min(stop, int(certain[i])))
        if not chunks:
            return None, is_ready
        chosen, starts, counts = np.array(chunks).T
        return step_of_drafter(scheduled, chosen, starts, counts), is_ready

    def _first_missing(self, request: Request) -> int:
        """Another request may have filled the blocks that the two share."""
        computed = int(self._num_computed[request.row])
        first = computed // self._block_size
        is_whole = self._is_whole[request.block_table[self._table, first:]]
        num_whole = int(np.append(is_whole, False).argmin())
        return max(computed, (first + num_whole) * self._block_size)

    def _note_computed(self, request: Request, count: int) -> None:
        before = int(self._num_computed[request.row])
        if count > before:
            self._num_computed[request.row] = count
            filled = slice(before // self._block_size, count // self._block_size)
            self._is_whole[request.block_table[self._table, filled]] = True
