"""The steady decode, in which the last step's requests each decode one more token.

Most steps of a busy server are such steps. They follow from the step before with a few additions,
so the host looks at no block table and searches no bucket.
"""

import numpy as np

from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.shapes import PassShape
from hpu_attn.engine.caches import Caches
from hpu_attn.engine.groups.base import NextTokens
from hpu_attn.engine.inputs import PassInputs, TokenInputs
from hpu_attn.engine.passes import PlannedStep
from hpu_attn.engine.requests import Requests, ScheduledStep
from hpu_attn.engine.step import BlockIds, Step


class SteadyDecode:
    """After `advance`, `planned` is the coming step's plan, or None if it must be planned anew."""

    def __init__(
        self, requests: Requests, caches: Caches, block_size: int, is_bucketed: bool
    ) -> None:
        self._requests = requests
        self._caches = caches
        self._block_size = block_size
        self._is_bucketed = is_bucketed
        self._scheduled: ScheduledStep | None = None
        self.planned: PlannedStep | None = None

    def remember(self, scheduled: ScheduledStep, planned: PlannedStep) -> None:
        """Take note of a step that has run, from which the next may follow."""
        is_plain = scheduled.only_decodes and not scheduled.step.unsettled_drafts
        self._scheduled = scheduled if is_plain else None
        # An exact shape changes with every new block, whereas a bucket has room.
        may_follow = is_plain and self._is_bucketed and _is_plain(planned.shape)
        self.planned = planned if may_follow else None

    def advance(self, step: Step) -> ScheduledStep | None:
        """Update the requests and place the blocks for a steady step. Any other step gives None."""
        last = self._scheduled
        last_plan = self.planned
        self._scheduled = None
        self.planned = None
        if last is None or not _follows(step, last.step):
            return None
        growing = (step.num_computed_tokens % self._block_size == 0).nonzero()[0]
        added_blocks = _one_block_each(step, growing)
        if added_blocks is None:
            return None

        scheduled = last._replace(step=step)
        fresh_blocks = self._requests.advance(scheduled, added_blocks)
        if last_plan and self._caches.extend(fresh_blocks):
            self.planned = self._next_plan(last_plan, growing, fresh_blocks)
        else:
            self._caches.arrange(self._requests, fresh_blocks)
        return scheduled

    def _next_plan(
        self, last: PlannedStep, growing: Ints, fresh_blocks: Ints
    ) -> PlannedStep | None:
        tokens = last.inputs.tokens
        increments = np.zeros(len(tokens.positions), np.int64)
        increments[: last.counts.tokens] = 1
        next_tokens = NextTokens(increments, growing, self._caches.to_physical(fresh_blocks))
        group_inputs = []
        for group, last_inputs in zip(self._caches.groups, last.inputs.groups, strict=True):
            advanced = group.advance(last_inputs, next_tokens)
            if advanced is None:
                return None
            group_inputs.append(advanced)
        token_inputs = TokenInputs(
            table_offsets=tokens.table_offsets + increments,
            positions=tokens.positions + increments,
            step_indices=tokens.step_indices,
        )
        inputs = PassInputs(token_inputs, tuple(group_inputs))
        counts = last.counts._replace(blocks_in_use=last.counts.blocks_in_use + len(growing))
        return PlannedStep(last.shape, inputs, (), counts, last.reason)


def _is_plain(shape: PassShape) -> bool:
    """Whether request i has token i and row i. A bucket for drafts has padding within its rows."""
    return shape.is_one_part and shape.parts[0].queries == 1


def _follows(step: Step, last: Step) -> bool:
    if step.new or step.block_tables or step.loaded_blocks or step.relayed_tokens:
        return False
    if step.finished or step.preempted or step.request_ids != last.request_ids:
        return False
    skips = step.num_computed_tokens - last.num_computed_tokens != 1
    return not np.count_nonzero(skips | (step.num_scheduled_tokens != 1))


def _one_block_each(step: Step, growing: Ints) -> dict[str, BlockIds] | None:
    """The block that each growing request begins. None if blocks come ahead, as for drafts."""
    if len(growing) != len(step.added_blocks):
        return None
    added_blocks = {}
    for i in growing.tolist():
        id = step.request_ids[i]
        block_ids = step.added_blocks.get(id)
        if block_ids is None or len(block_ids[0]) != 1:
            return None
        added_blocks[id] = block_ids
    return added_blocks
