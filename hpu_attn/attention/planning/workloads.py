"""Chooses the planner for what a scheduler can send."""

from collections.abc import Callable

import numpy as np

from hpu_attn.attention.planning.batch import Batch, Mask
from hpu_attn.attention.planning.encoder import EncoderPlanner
from hpu_attn.attention.planning.planner import Planner, StepPlan
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Workload
from hpu_attn.attention.planning.step_time import StepTime


class PromptPlanner(Planner):
    """Plans even a chunk of one token as a prompt, so that no bucket for decodes is needed."""

    def plan(
        self,
        batch: Batch,
        decoding: Mask | None = None,
        may_use: Callable[[PassShape], bool] = lambda bucket: True,
    ) -> StepPlan:
        return super().plan(batch, np.zeros(len(batch.seq_lens), bool), may_use)


def planner_for(
    workload: Workload, time: StepTime, contiguous: bool | None, buckets: Buckets | None
) -> Planner | EncoderPlanner:
    if workload is Workload.ENCODING:
        return EncoderPlanner(buckets)
    if workload is Workload.PROMPTS:
        return PromptPlanner(time, contiguous, buckets)
    return Planner(time, contiguous, buckets)
