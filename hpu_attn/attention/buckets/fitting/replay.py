"""What some buckets cost some traffic, from the plans that a server would make."""

from dataclasses import dataclass

import numpy as np

from hpu_attn.attention.buckets.fitting.default_traffic import default_traffic
from hpu_attn.attention.buckets.fitting.samples import Sample, Traffic, holes_in
from hpu_attn.attention.buckets.target import Target
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.shapes import Buckets, blocks_of

_DEFAULT_LOADS = 200


@dataclass
class Cost:
    """The cost of the steps that only decode, or of those with prompts, summed over all."""

    graphs: int
    steps: float = 0.0
    passes: float = 0.0
    cut_passes: float = 0.0
    tokens: float = 0.0
    padded_tokens: float = 0.0  # the real ones included
    blocks: float = 0.0  # the distinct ones that a step needs
    blocks_read: float = 0.0  # with padding, holes and repeats
    time: float = 0.0  # estimated, in seconds


def replay(traffic: Traffic, buckets: Buckets, target: Target) -> dict[str, Cost]:
    """Return the cost of each phase of which the traffic has steps."""
    traffic = traffic.within(target.limits)
    replayer = _Replayer(buckets, target, traffic.window)
    plain = Cost(buckets.decode_graphs)
    for decode in traffic.decode:
        replayer.add(plain, decode.weight, decode, Sample.empty())
    mixed = Cost(buckets.prompt_graphs)
    for decode, prompt in zip(traffic.beside, traffic.prompt, strict=True):
        replayer.add(mixed, prompt.weight, decode, prompt)
    costs = {"decode": plain, "prompt": mixed}
    return {phase: cost for phase, cost in costs.items() if cost.steps}


def replay_default(buckets: Buckets, target: Target) -> dict[str, Cost]:
    """Do as `replay` for default traffic, on other steps than buckets are fitted to."""
    window = target.time.widest.size.window
    traffic = default_traffic(target.limits, _DEFAULT_LOADS, seed=1, window=window)
    return replay(traffic, buckets, target)


class _Replayer:
    def __init__(self, buckets: Buckets, target: Target, window: int | None) -> None:
        self._planner = Planner(target.time, target.contiguous, buckets)
        self._target = target
        self._window = window

    def add(self, cost: Cost, steps: float, decode: Sample, prompt: Sample) -> None:
        limits = self._target.limits
        sample = decode.followed_by(prompt).within(limits, self._window, decodes=False)
        batch = sample.batch(limits, self._window, holes_in(self._target.defrag, 0.5))
        plan = self._planner.plan(batch, np.arange(len(sample.queries)) < len(decode.queries))
        assert plan.bucket is not None
        shapes = list(plan.bucket.parts) or [part.shape for part in plan.parts]
        cost.steps += steps
        cost.passes += steps
        cost.cut_passes += steps * plan.bucket.is_cut
        cost.tokens += steps * int(sample.queries.sum())
        cost.padded_tokens += steps * plan.bucket.tokens
        cost.blocks += steps * int(np.count_nonzero(np.bincount(batch.blocks)))
        cost.blocks_read += steps * sum(blocks_of(shape, limits.block_size) for shape in shapes)
        cost.time += steps * self._target.time.of_pass(plan.bucket, shapes)
