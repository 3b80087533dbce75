"""What some buckets cost some traffic, from the plans that a server would make."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.fitting.fit import holes_in
from hpu_attn.attention.buckets.fitting.samples import Sample, Traffic
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.planner import Buckets, Planner
from hpu_attn.attention.planning.step_time import blocks_of
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings


class Cost(NamedTuple):
    """Of the decodes or of the prompts, summed over all steps."""

    graphs: int
    steps: float
    passes: float
    tokens: float
    padded_tokens: float  # the real ones included
    blocks: float  # the distinct ones that a step needs
    blocks_read: float  # with padding, holes and repeats
    time: float  # modelled, in the unit of `step_time`


def replay(
    traffic: Traffic, buckets: Buckets, limits: Limits, settings: Settings, profile: Profile
) -> dict[str, Cost]:
    """For each phase of which the traffic has steps."""
    planner, traffic = Planner(profile, settings.contiguous, buckets), traffic.within(limits)

    def cost(samples: Sequence[Sample], graphs: int, decodes: bool) -> Cost:
        sums = np.zeros(len(Cost._fields) - 1)
        for sample in samples:
            batch = sample.batch(limits, traffic.window, holes_in(settings, 0.5))
            plan = planner.plan(batch, np.full(len(sample.queries), decodes))
            shapes = [part.shape for part in plan.parts]
            tokens = sample.queries.sum(), sum(shape.tokens for shape in shapes)
            read = sum(blocks_of(shape, limits.block_size) for shape in shapes)
            blocks = np.count_nonzero(np.bincount(batch.blocks)), read
            time = sum(map(limits.time_of, shapes))
            sums += sample.weight * np.array([1, len(shapes), *tokens, *blocks, time])
        return Cost(graphs, *sums.tolist())

    costs = {
        "decode": cost(traffic.decode, len(buckets.decode), True),
        "prompt": cost(traffic.prompt, len(buckets.prompt), False),
    }
    return {phase: own for phase, own in costs.items() if own.steps}
