"""How long typical steps and whole prompts take, by the model of a card's time. It is in ms."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpu_attn.attention.planning.shapes import Buckets, PassShape, Workload
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.attention.planning.workloads import planner_for
from hpu_attn.tools.sizing.loads import Load


class StagePlanning(NamedTuple):
    """What the runner of one pipeline stage plans its steps by."""

    time: StepTime
    contiguous: bool | None
    buckets: Buckets | None
    workload: Workload = Workload.GENERATION


class StepTimer:
    """Plans each step as the stages' runners do, and prices it. Nothing else runs beside it."""

    def __init__(
        self, stages: Sequence[StagePlanning], longest_chunk: int, chunk_unit: int = 1
    ) -> None:
        """All chunks of a prompt but its last end at multiples of `chunk_unit`, where they can."""
        self._stages = [
            (stage.time, planner_for(stage.workload, stage.time, stage.contiguous, stage.buckets))
            for stage in stages
        ]
        self._longest_chunk = longest_chunk
        self._chunk_unit = chunk_unit

    def step(self, load: Load) -> float:
        """One step through all stages and the LM head."""
        return sum(self._passes(load)) + self._lm_head(load.sequences)

    def first_token(self, prompt_len: int) -> float:
        """All chunks of a prompt. A stage takes the next chunk as soon as it has passed one on."""
        finished_at = [0.0] * len(self._stages)
        for start, stop in self._chunks(prompt_len):
            arrives_at = 0.0
            for stage, duration in enumerate(self._passes(Load(1, stop, queries=stop - start))):
                finished_at[stage] = max(finished_at[stage], arrives_at) + duration
                arrives_at = finished_at[stage]
        return finished_at[-1] + self._lm_head(1)

    def _chunks(self, prompt_len: int) -> Iterator[tuple[int, int]]:
        start = 0
        while start < prompt_len:
            stop = min(start + self._longest_chunk, prompt_len)
            aligned = stop - stop % self._chunk_unit
            if aligned > start:
                stop = aligned
            yield start, stop
            start = stop

    def _passes(self, load: Load) -> list[float]:
        """The forward pass of each stage."""
        durations = []
        for time, planner in self._stages:
            batch = load.batch(time.widest.size.window, time.block_size)
            plan = planner.plan(batch, decoding=batch.query_lens == 1)
            parts = [part.shape for part in plan.parts]
            shape = plan.bucket or PassShape(load.sequences * load.queries, tuple(parts))
            durations.append(1e3 * time.of_pass(shape, parts))
        return durations

    def _lm_head(self, rows: int) -> float:
        time, _ = self._stages[-1]
        return 1e3 * float(time.card.lm_head(rows))
