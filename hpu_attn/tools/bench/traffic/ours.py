"""The time of steps as our engine runs them: with its placement of blocks, and its planner."""

from dataclasses import replace
from typing import NamedTuple

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.moves import in_fixed_sizes
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.attention.planning.placement import BlockRemapping, Moves
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Shape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.settings import Settings
from hpu_attn.engine.caches import sliced_spans
from hpu_attn.engine.heads.row_sizes import row_sizes
from hpu_attn.engine.programs import padded_size
from hpu_attn.tools.bench.traffic.prices import block_copy
from hpu_attn.vllm_plugin.probes.closed_loop import LoopStep, LoopSteps


class PricedStep(NamedTuple):
    tokens: int  # without padding
    bucket: PassShape
    parts: list[Shape]
    pass_seconds: float
    lm_head_seconds: float
    move_seconds: float

    @property
    def seconds(self) -> float:
        return self.pass_seconds + self.lm_head_seconds + self.move_seconds


def priced_steps(
    steps: LoopSteps, limits: Limits, buckets: Buckets, time: StepTime
) -> list[PricedStep]:
    """Price the steady steps, for a server with prefix caching and no flag."""
    server = PricingServer(limits, buckets, time)
    for step in steps.ramp:
        server.place(step)
    return [server.run(step) for step in steps.steady]


class PricingServer:
    def __init__(self, limits: Limits, buckets: Buckets, time: StepTime) -> None:
        self._time = time
        self._planner = Planner(time, contiguous=None, buckets=buckets)
        self._scratch_block = limits.num_blocks
        self._head_sizes = row_sizes(buckets, limits)
        self._remapping = BlockRemapping(
            limits.num_blocks,
            keep_freed=True,
            threshold=Settings().defrag_threshold,
            spans=sliced_spans(buckets),
        )

    def place(self, step: LoopStep) -> float:
        """Place the step's blocks, and return the time of the moves that this takes."""
        if not self._time.card.profile.prefers_contiguous:
            return 0.0
        return self._time_of(self._remapping.arrange(step.blocks_in_use, step.fresh_blocks))

    def placed(self, batch: Batch) -> Batch:
        """Give the batch with its blocks where they lie."""
        return replace(batch, blocks=self._remapping.physical[batch.blocks])

    def run(self, step: LoopStep) -> PricedStep:
        move_seconds = self.place(step)
        batch = self.placed(step.batch)
        num_drafts = 0 if batch.num_drafts is None else batch.num_drafts
        plan = self._planner.plan(batch, batch.query_lens == 1 + num_drafts)
        assert plan.bucket is not None
        parts = [part.shape for part in plan.parts]
        return PricedStep(
            tokens=int(batch.query_lens.sum()),
            bucket=plan.bucket,
            parts=parts,
            pass_seconds=self._time.of_pass(plan.bucket, parts),
            lm_head_seconds=self._lm_head(int(step.is_sampled.sum())),
            move_seconds=move_seconds,
        )

    def _lm_head(self, rows: int) -> float:
        if rows == 0:
            return 0.0
        return float(self._time.card.lm_head(padded_size(rows, self._head_sizes)))

    def _time_of(self, moves: Moves) -> float:
        """Each run of moves is one graph, and is padded."""
        seconds = 0.0
        for run in in_fixed_sizes(moves, self._scratch_block):
            seconds += self._time.card.launch + len(run) // 2 * block_copy(self._time)
        return seconds
