"""The benchmark's traffic, and the steps that vLLM's scheduler makes of it."""

from typing import NamedTuple

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.vllm_plugin.probes.closed_loop import ClosedLoop, Lengths, LoopSteps, record

LIMITS = Limits(
    max_num_seqs=256,
    max_model_len=131072,
    max_num_batched_tokens=2048,
    num_blocks=5600,
    block_size=128,
)
LOOPS = {
    "chat": ClosedLoop(clients=64, prompt=Lengths(50, 1000), output=Lengths(100, 400)),
    "short": ClosedLoop(clients=128, prompt=Lengths(30, 200), output=Lengths(10, 40)),
    "documents": ClosedLoop(clients=64, prompt=Lengths(1000, 4000), output=Lengths(100, 400)),
    "long": ClosedLoop(clients=128, prompt=Lengths(896, 1152), output=Lengths(896, 1152)),
    "agents": ClosedLoop(
        clients=64,
        prompt=Lengths(200, 3000),
        output=Lengths(100, 400),
        prefixes=2,
        prefix_tokens=8192,
    ),
}
_LIFETIMES = 3  # The steady steps are those in which each client finishes about so many requests.
_MOST_STEPS = 1024


class Recorded(NamedTuple):
    """One loop's steps. No card or backend has a part in them, so they serve for all."""

    with_prefix_caching: LoopSteps
    without_prefix_caching: LoopSteps


def recorded(loop: ClosedLoop, seed: int = 0) -> Recorded:
    num_steps = min(_LIFETIMES * loop.output.most, _MOST_STEPS)
    return Recorded(
        with_prefix_caching=record(loop, LIMITS, True, num_steps, seed),
        without_prefix_caching=record(loop, LIMITS, False, num_steps, seed),
    )
