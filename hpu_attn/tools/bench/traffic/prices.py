"""What the rivals' prices have in common, beside the model of a step's time."""

from collections.abc import Sequence
from dataclasses import replace

from hpu_attn.attention.planning.step_time import GroupTime, StepTime
from hpu_attn.vllm_plugin.probes.closed_loop import LoopStep


def tokens_per_second(steps: Sequence[LoopStep], seconds: Sequence[float]) -> float:
    """Only output tokens count."""
    return sum(int(step.is_sampled.sum()) for step in steps) / sum(seconds)


def block_read(time: StepTime) -> float:
    """The time of one pass over a block's K and V, in all layers."""
    size = time.widest.size
    return float(size.layers * time.card.moving(size.token_bytes * time.block_size))


def block_copy(time: StepTime) -> float:
    """The time in which a block is gathered, and written to another place."""
    return 2 * block_read(time) + time.widest.gather


def without_copies(time: StepTime) -> GroupTime:
    """Price dense attention as if it passed over each byte once, with no gather and no guard."""
    profile = time.card.profile
    free_copies = replace(profile, gathered_block_cost=profile.sliced_block_cost)
    return replace(time.widest, card=replace(time.card, profile=free_copies))
