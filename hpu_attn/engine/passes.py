"""Plans the inputs of a step's one forward pass. This is all work of the host."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import (
    Batch,
    Chunks,
    Ints,
    PaddingIndex,
    ceil_div,
    first_visible,
    ranges,
    starts_of,
)
from hpu_attn.attention.planning.decode import DecodePlan, DecodeShape
from hpu_attn.attention.planning.planner import PartPlan, StepPlan
from hpu_attn.attention.planning.prefill import PrefillPlan
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Shape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.attention.planning.workloads import planner_for
from hpu_attn.engine.caches import Caches
from hpu_attn.engine.counters import StepCounts
from hpu_attn.engine.groups.base import CacheGroup, GroupLayout, GroupPart, PartShape, PassPlan
from hpu_attn.engine.groups.lookahead import LookaheadGroup
from hpu_attn.engine.images import image_runs
from hpu_attn.engine.inputs import GroupInputs, PassInputs, TokenInputs
from hpu_attn.engine.options import Options
from hpu_attn.engine.requests import ScheduledStep
from hpu_attn.engine.token_table import TokenTable


class PlannedPart(NamedTuple):
    """A part that runs at the cuts of a pass."""

    shape: PartShape
    inputs: tuple[GroupInputs, ...]  # one for each cache group of the kind that runs it


class PlannedStep(NamedTuple):
    shape: PassShape
    inputs: PassInputs[np.ndarray]
    cut_parts: Sequence[PlannedPart]  # none unless the pass is cut
    counts: StepCounts
    reason: str  # why its decodes take their path


class StepPlanner:
    def __init__(
        self,
        caches: Caches,
        groups: Sequence[CacheGroup],
        table: TokenTable,
        options: Options,
        limits: Limits,
        buckets: Buckets | None,
        time: StepTime,
    ) -> None:
        self._caches = caches
        self._groups = groups
        self._looks_ahead = any(isinstance(group, LookaheadGroup) for group in groups)
        self._table = table
        self._block_size = limits.block_size
        self._attention = planner_for(limits.workload, time, options.settings.contiguous, buckets)
        # Padding reads the token table's spare row, and writes the spare row of the step's buffers.
        self._padding_token = np.array(
            [[table.padding_offset], [0], [limits.max_num_batched_tokens]]
        )

    def plan(self, scheduled: ScheduledStep) -> PlannedStep:
        groups = self._groups
        batches = [self.batch(scheduled, group.layout) for group in groups]
        runs = image_runs(scheduled) if self._looks_ahead else None
        by_group = list(zip(groups, batches, strict=True))

        def all_hold(shape: PassShape) -> bool:
            return runs is None and all(group.holds(batch, shape) for group, batch in by_group)

        # The widest group comes first. What it reads decides the shapes.
        step_plan = self._attention.plan(batches[0], scheduled.is_decode, all_hold)
        num_tokens = int(scheduled.step.num_scheduled_tokens.sum())
        if runs is None:
            plan, padding = _lay_out(step_plan, batches[0], num_tokens, scheduled.rows)
        else:
            plan = _cut_for_images(step_plan, batches[0], num_tokens, scheduled.rows, runs)
            padding = None

        columns = self._token_columns(scheduled).take(plan.step_indices, 1)
        group_inputs = tuple([group.plan(batch, plan) for group, batch in by_group])
        inputs = PassInputs(TokenInputs._make(columns), group_inputs, padding)
        cut_parts = _cut_parts(by_group, plan) if plan.shape.is_cut else []
        counts = StepCounts.of(step_plan, num_tokens)
        return PlannedStep(plan.shape, inputs, cut_parts, counts, step_plan.reason)

    def plan_writes(self, scheduled: ScheduledStep, size: int) -> PassInputs[np.ndarray]:
        """Plan a pass of `size` tokens that only stores the step's K and V, and so has no parts."""
        step_indices = np.arange(size)
        step_indices[scheduled.step.num_scheduled_tokens.sum() :] = -1
        group_inputs = []
        for group in self._groups:
            batch = self.batch(scheduled, group.layout)
            plan = PassPlan(PassShape(size), (), batch, step_indices, True, scheduled.rows)
            group_inputs.append(group.plan(batch, plan))
        columns = self._token_columns(scheduled).take(step_indices, 1)
        return PassInputs(TokenInputs._make(columns), tuple(group_inputs))

    def idle_inputs(self, shape: PassShape) -> PassInputs[np.ndarray]:
        """Give the inputs of a pass in which every token is padding."""
        tokens: TokenInputs[Ints] = TokenInputs._make(self._padding_token.repeat(shape.tokens, 1))
        group_inputs = tuple(group.idle_inputs(shape) for group in self._groups)
        padding = None
        if not (shape.is_cut or shape.is_one_part):
            padding = _padding_index([_idle_plan(part) for part in shape.parts], shape.tokens)
        return PassInputs(tokens, group_inputs, padding)

    def batch(self, scheduled: ScheduledStep, layout: GroupLayout) -> Batch:
        """Give the step's sequences with the physical blocks that one group reads for them."""
        step = scheduled.step
        seq_lens = step.seq_lens
        least_starts = step.num_computed_tokens - scheduled.most_lags
        firsts = first_visible(least_starts, layout.window) // self._block_size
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
            most_lags=scheduled.most_lags,
            num_drafts=scheduled.num_drafts,
        )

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


def _cut_parts(by_group: Sequence[tuple[CacheGroup, Batch]], plan: PassPlan) -> list[PlannedPart]:
    """The groups of one kind have the same parts, and one graph runs each part for them all."""
    by_kind: dict[type[CacheGroup], list[Sequence[GroupPart]]] = {}
    for group, batch in by_group:
        by_kind.setdefault(group.layout.kind, []).append(group.plan_parts(batch, plan))
    planned = []
    for parts_by_group in by_kind.values():
        for in_groups in zip(*parts_by_group, strict=True):
            inputs = tuple(part.inputs for part in in_groups)
            planned.append(PlannedPart(in_groups[0].shape, inputs))
    return planned


def _lay_out(
    step_plan: StepPlan, batch: Batch, num_tokens: int, rows: Ints
) -> tuple[PassPlan, PaddingIndex[Ints] | None]:
    """Decide where the step's tokens lie in its pass, and how attention's parts find theirs."""
    bucket = step_plan.bucket
    parts = step_plan.parts
    if bucket is None:
        return _lay_out_exactly(parts, batch, rows)
    if bucket.is_one_part:
        step_indices = parts[0].token_indices
        return PassPlan(bucket, parts, batch, step_indices, is_bucketed=True, rows=rows), None

    step_indices = np.arange(bucket.tokens)
    step_indices[num_tokens:] = -1
    if bucket.is_cut:
        return PassPlan(bucket, parts, batch, step_indices, is_bucketed=True, rows=rows), None
    by_shape = {part.shape: part for part in parts}
    parts = [by_shape.get(shape) or _idle_plan(shape) for shape in bucket.parts]
    plan = PassPlan(bucket, parts, batch, step_indices, is_bucketed=True, rows=rows)
    return plan, _padding_index(parts, bucket.tokens)


def _cut_for_images(
    step_plan: StepPlan, batch: Batch, num_tokens: int, rows: Ints, runs: Chunks
) -> PassPlan:
    """Tokens that see each other need a cut pass, also on a device without buckets."""
    shape = step_plan.bucket or PassShape(num_tokens)
    plan, _ = _lay_out(replace(step_plan, bucket=shape), batch, num_tokens, rows)
    return plan._replace(is_bucketed=step_plan.bucket is not None, image_runs=runs)


def _lay_out_exactly(
    parts: Sequence[PartPlan], batch: Batch, rows: Ints
) -> tuple[PassPlan, PaddingIndex[Ints] | None]:
    """The parts' tokens lie end to end. Where rows are ragged, only attention sees padding."""
    step_indices = np.concatenate([part.token_indices for part in parts])
    is_real = step_indices >= 0
    padding = None
    if not is_real.all():
        step_indices = step_indices[is_real]
        padding = PaddingIndex(pad=is_real.cumsum() - 1, unpad=is_real.nonzero()[0])
    shape = PassShape(len(step_indices), tuple([part.shape for part in parts]))
    return PassPlan(shape, parts, batch, step_indices, is_bucketed=False, rows=rows), padding


def _padding_index(parts: Sequence[PartPlan], num_tokens: int) -> PaddingIndex[Ints]:
    """Map a pass of `num_tokens`, which begins with the step's in their order, to its parts."""
    step_indices = np.concatenate([part.token_indices for part in parts])
    is_real = step_indices >= 0
    unpad = np.full(num_tokens, len(step_indices))
    unpad[step_indices[is_real]] = is_real.nonzero()[0]
    # A part's padding may take any query, since its result is dropped and reaches no other.
    return PaddingIndex(pad=step_indices.clip(min=0), unpad=unpad)


def _idle_plan(shape: Shape) -> PartPlan:
    """Plan a part of a whole graph for a step that has no use for it."""
    nothing = np.zeros(0, np.int64)
    rows = Chunks(sequences=nothing, starts=nothing, stops=nothing)
    token_indices = np.full(shape.tokens, -1)
    if isinstance(shape, DecodeShape):
        return DecodePlan(shape, shape.idle_index(), token_indices, blocks_in_use=0, rows=rows)
    return PrefillPlan(shape, shape.idle_index(), token_indices, rows)
