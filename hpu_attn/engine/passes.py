"""Cuts a step into forward passes, and plans the inputs of each. This is all work of the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import (
    Batch,
    Ints,
    PaddingIndex,
    ceil_div,
    first_visible,
    ranges,
    starts_of,
)
from hpu_attn.attention.planning.planner import PartPlan, Planner
from hpu_attn.attention.planning.shapes import Buckets, Shape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.engine.caches import Caches
from hpu_attn.engine.counters import StepCounts
from hpu_attn.engine.groups.base import GroupLayout, PassPlan
from hpu_attn.engine.inputs import PassInputs, TokenInputs
from hpu_attn.engine.options import Options
from hpu_attn.engine.requests import ScheduledStep
from hpu_attn.engine.token_table import TokenTable


class ForwardPass(NamedTuple):
    shapes: Sequence[Shape]  # of its parts. With buckets it has one part, whose shape is a bucket.
    inputs: PassInputs[np.ndarray]


class PlannedStep(NamedTuple):
    passes: Sequence[ForwardPass]
    counts: StepCounts
    reason: str  # why its decodes take their path


class StepPlanner:
    def __init__(
        self,
        caches: Caches,
        table: TokenTable,
        options: Options,
        limits: Limits,
        buckets: Buckets | None,
        time: StepTime,
    ) -> None:
        self._caches = caches
        self._table = table
        self._block_size = limits.block_size
        self._is_bucketed = buckets is not None
        self._attention = Planner(time, options.settings.contiguous, buckets)
        # Padding reads the token table's spare row, and writes the spare row of the step's buffers.
        self._padding_token = np.array(
            [[table.padding_offset], [0], [limits.max_num_batched_tokens]]
        )

    def plan(self, scheduled: ScheduledStep) -> PlannedStep:
        groups = self._caches.groups
        batches = [self.batch(scheduled, group.layout) for group in groups]
        # The widest group comes first. What it reads decides the passes and their shapes.
        step_plan = self._attention.plan(batches[0], scheduled.is_decode)
        if self._is_bucketed:
            indices = np.concatenate([part.token_indices for part in step_plan.parts])
            plans = [PassPlan(step_plan.parts, batches[0], indices, is_bucketed=True)]
            padding = None
        else:
            plan, padding = self._exact_pass(step_plan.parts, batches[0])
            plans = [plan]

        by_group = [group.plan(batch, plans) for group, batch in zip(groups, batches, strict=True)]
        tokens = self._token_columns(scheduled)
        passes = []
        for plan, group_inputs in zip(plans, zip(*by_group, strict=True), strict=True):
            token_inputs: TokenInputs[Ints] = TokenInputs._make(tokens.take(plan.step_indices, 1))
            shapes = [part.shape for part in plan.parts]
            passes.append(ForwardPass(shapes, PassInputs(token_inputs, group_inputs, padding)))
        num_tokens = int(scheduled.step.num_scheduled_tokens.sum())
        counts = StepCounts.of(step_plan, num_tokens, self._is_bucketed)
        return PlannedStep(passes, counts, step_plan.reason)

    def idle_inputs(self, shapes: Sequence[Shape]) -> PassInputs[np.ndarray]:
        """Give the inputs of a pass in which every token is padding."""
        num_tokens = sum(shape.tokens for shape in shapes)
        tokens: TokenInputs[Ints] = TokenInputs._make(self._padding_token.repeat(num_tokens, 1))
        return PassInputs(tokens, tuple(group.idle_inputs(shapes) for group in self._caches.groups))

    def batch(self, scheduled: ScheduledStep, layout: GroupLayout) -> Batch:
        """Give the step's sequences with the physical blocks that one group reads for them."""
        step = scheduled.step
        seq_lens = step.seq_lens
        firsts = first_visible(step.num_computed_tokens, layout.window) // self._block_size
        stops = ceil_div(seq_lens, self._block_size)  # A table may have more, as for drafts.
        bounds = zip(scheduled.requests, firsts.tolist(), stops.tolist(), strict=True)
        table = layout.table
        block_ids = [request.block_table[table, first:stop] for request, first, stop in bounds]
        return Batch(
            blocks=self._caches.to_physical(np.concatenate(block_ids)),
            table_starts=starts_of(stops - firsts) - firsts,
            seq_lens=seq_lens,
            query_lens=step.num_scheduled_tokens,
            block_size=self._block_size,
            window=layout.window,
        )

    def _exact_pass(
        self, parts: Sequence[PartPlan], batch: Batch
    ) -> tuple[PassPlan, PaddingIndex[Ints] | None]:
        """One pass holds all parts. Where their rows are ragged, only attention sees padding."""
        step_indices = np.concatenate([part.token_indices for part in parts])
        is_real = step_indices >= 0
        padding = None
        if not is_real.all():
            step_indices = step_indices[is_real]
            padding = PaddingIndex(pad=is_real.cumsum() - 1, unpad=is_real.nonzero()[0])
        return PassPlan(parts, batch, step_indices, is_bucketed=False), padding

    def _token_columns(self, scheduled: ScheduledStep) -> Ints:
        """A column of `TokenInputs` for each token of the step, and a last one for padding."""
        step = scheduled.step
        positions = ranges(step.num_computed_tokens, step.num_scheduled_tokens)
        rows = scheduled.rows.repeat(step.num_scheduled_tokens)
        tokens = TokenInputs(
            table_offsets=self._table.offsets(rows, positions),
            positions=positions,
            step_indices=np.arange(len(positions)),
        )
        return np.concatenate([np.array(tokens), self._padding_token], 1)
