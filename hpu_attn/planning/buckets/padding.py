"""How much a set of buckets pads, on average."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.planning.batch import Ints, ceil_div
from hpu_attn.planning.buckets.limits import Limits
from hpu_attn.planning.shapes import Shape


class Padding(NamedTuple):
    """Padding as a share of the real amount, summed over all steps."""

    tokens: float
    blocks: float


def uniform_steps(limits: Limits, prompt: bool, count: int = 4000) -> tuple[Ints, Ints]:
    """Tokens drawn uniformly, and then blocks, from what the limits allow."""
    random = np.random.default_rng(0)
    tokens = random.integers(
        1, (limits.prompt_tokens if prompt else limits.decode_tokens) + 1, count
    )
    if prompt:
        return tokens, random.integers(
            ceil_div(tokens, limits.block_size), limits.prompt_blocks + 1
        )
    most = np.minimum(tokens * limits.blocks_per_sequence, limits.num_blocks)
    return tokens, random.integers(np.minimum(tokens, most), most + 1)


def mean_padding(limits: Limits, buckets: Sequence[Shape]) -> Padding:
    """For buckets of one kind, cheapest first, on a compact cache. Split steps are left out."""
    steps = np.stack(uniform_steps(limits, buckets[0].prompt), 1)
    sizes = np.array([(shape.tokens, shape.blocks) for shape in buckets])
    steps = np.append(steps, sizes[:1], 0)  # So that at least one step fits.
    holds = np.all(sizes >= steps[:, None], axis=2)
    whole = holds.any(1)
    return Padding(*(sizes[holds.argmax(1)][whole].sum(0) / steps[whole].sum(0) - 1).tolist())
