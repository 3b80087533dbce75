"""Prices one loop's steps for each rival on one card, which makes one row of the results."""

import numpy as np

from hpu_attn.attention.buckets.design import as_listed, budgets, design_buckets, target_of
from hpu_attn.attention.buckets.fitting.fit import fit_to
from hpu_attn.attention.buckets.fitting.samples import Step, Traffic
from hpu_attn.attention.buckets.listed import Listed
from hpu_attn.attention.planning.padding import BOUNDED_FROM
from hpu_attn.attention.planning.shapes import Buckets
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.traffic.ideal import ideal_times
from hpu_attn.tools.bench.traffic.loops import LIMITS, Recorded
from hpu_attn.tools.bench.traffic.ours import priced_steps
from hpu_attn.tools.bench.traffic.peer_steps import PeerFlags
from hpu_attn.tools.bench.traffic.peer_time import peer_times
from hpu_attn.tools.bench.traffic.prices import tokens_per_second
from hpu_attn.vllm_plugin.probes.closed_loop import LoopSteps

# To gather without prefix caching is never quicker than to gather with it, so that is left out.
PEER_FLAGS = {
    "default": PeerFlags(),
    "merged": PeerFlags(merged_prefill=True),
    "contiguous": PeerFlags(prefix_caching=False, contiguous=True),
    "contiguous, merged": PeerFlags(prefix_caching=False, contiguous=True, merged_prefill=True),
}


def step_time(profile: Profile) -> StepTime:
    return StepTime(CardTime(profile, LLAMA_3_8B), LIMITS.block_size)


def compared(name: str, recorded: Recorded, time: StepTime, fitted: Buckets | None = None) -> Row:
    """Throughput is in output tokens a second. The peer has the flags that give it the most."""
    steps = recorded.with_prefix_caching
    buckets = design_buckets(LIMITS, Settings(), time)
    priced = priced_steps(steps, LIMITS, buckets, time)
    ours = tokens_per_second(steps.steady, [step.seconds for step in priced])
    ideal = tokens_per_second(steps.steady, ideal_times(steps.steady, time))
    peers = peer_throughputs(recorded, time)
    best_flags = max(peers, key=peers.__getitem__)
    large_steps = [step for step in priced if step.tokens >= BOUNDED_FROM]
    paddings = [step.bucket.tokens / step.tokens - 1 for step in large_steps]
    figures = {
        "ours": ours,
        "peer": peers[best_flags],
        "ideal": ideal,
        "ours/peer": ours / peers[best_flags],
        "ours/ideal": ours / ideal,
        "mean padding": float(np.mean(paddings)),
        "worst padding": max(paddings),
        "cut steps": float(np.mean([step.bucket.is_cut for step in priced])),
        "graphs": buckets.num_graphs,
    }
    if fitted:
        seconds = [step.seconds for step in priced_steps(steps, LIMITS, fitted, time)]
        figures["fitted/ideal"] = tokens_per_second(steps.steady, seconds) / ideal
    case = {"card": time.card.profile.name, "traffic": name, "peer's flags": best_flags}
    return Row(case, figures=figures)


def peer_throughputs(recorded: Recorded, time: StepTime) -> dict[str, float]:
    throughputs = {}
    for name, flags in PEER_FLAGS.items():
        steps = recorded.with_prefix_caching
        if not flags.prefix_caching:
            steps = recorded.without_prefix_caching
        throughputs[name] = tokens_per_second(steps.steady, peer_times(steps, LIMITS, flags, time))
    return throughputs


def fitted_buckets(steps: LoopSteps, time: StepTime) -> Buckets:
    """Fit buckets to these steps, as `hpu-attn buckets` would to a server's recording of them."""
    recorded = [Step.of(1, step.batch, step.batch.query_lens == 1) for step in steps.steady]
    settings = Settings()
    target = target_of(LIMITS, settings, time)
    buckets = fit_to(Traffic.of_steps(recorded), target).buckets(*budgets(target, settings))
    return as_listed(target, settings, Listed(LIMITS.block_size, buckets))
