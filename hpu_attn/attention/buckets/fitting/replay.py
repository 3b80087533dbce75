"""What some buckets cost some traffic, from the plans that a server would make."""

from dataclasses import dataclass

import numpy as np

from hpu_attn.attention.buckets.fitting.samples import Traffic, holes_in
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.planner import Buckets, Planner
from hpu_attn.attention.planning.step_time import blocks_of
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings


@dataclass
class Cost:
    """The cost of the decodes or of the prompts, summed over all steps."""

    graphs: int
    steps: float = 0.0
    passes: float = 0.0
    tokens: float = 0.0
    padded_tokens: float = 0.0  # the real ones included
    blocks: float = 0.0  # the distinct ones that a step needs
    blocks_read: float = 0.0  # with padding, holes and repeats
    time: float = 0.0  # modelled, in the unit of `step_time`


def replay(
    traffic: Traffic, buckets: Buckets, limits: Limits, settings: Settings, profile: Profile
) -> dict[str, Cost]:
    """Return the cost of each phase of which the traffic has steps."""
    planner = Planner(profile, settings.contiguous, buckets)
    traffic = traffic.within(limits)
    costs = {"decode": Cost(len(buckets.decode)), "prompt": Cost(len(buckets.prompt))}
    for phase, samples in (("decode", traffic.decode), ("prompt", traffic.prompt)):
        cost = costs[phase]
        for sample in samples:
            batch = sample.batch(limits, traffic.window, holes_in(settings, 0.5))
            plan = planner.plan(batch, np.full(len(sample.queries), phase == "decode"))
            shapes = [part.shape for part in plan.parts]
            steps = sample.weight
            cost.steps += steps
            cost.passes += steps * len(shapes)
            cost.tokens += steps * int(sample.queries.sum())
            cost.padded_tokens += steps * sum(shape.tokens for shape in shapes)
            cost.blocks += steps * int(np.count_nonzero(np.bincount(batch.blocks)))
            cost.blocks_read += steps * sum(blocks_of(shape, limits.block_size) for shape in shapes)
            cost.time += steps * sum(limits.time_of(shape) for shape in shapes)
    return {phase: cost for phase, cost in costs.items() if cost.steps}
