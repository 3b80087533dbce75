"""Fits what the portable kernel pays for a block that it reads once for many readers."""

from dataclasses import replace

import numpy as np
from tqdm import tqdm

from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.config.profiles import Profile
from hpu_attn.tools.bench.cases import BLOCK_SIZE, Case
from hpu_attn.tools.bench.constants import Figures, Measured
from hpu_attn.tools.bench.estimate import layer_time
from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.results import Timing
from hpu_attn.tools.bench.workload import Workload


def fit_shared(harness: Harness, profile: Profile, layers: list[Case]) -> Figures:
    """The profile's figures for a shared block and for each query that meets it, with sources.

    Reading a prefix for each reader adds a known number of gathered blocks to a step without one.
    That gives the unit for what reading it once adds. A line through those costs, by the number
    of readers, gives the two figures. There are none if the timings are too noisy.
    """
    usual = ((2, 8, 32), 16) if harness.on_cpu else ((2, 16, 128), 32)
    counts, prefix = ((2, 8), 4) if harness.quick else usual
    by_sdpa = harness.device.ops.hpu is not None
    keys = [f"{'sdpa_' * by_sdpa}shared_{part}_cost" for part in ("block", "query")]
    free: dict = dict.fromkeys(keys, 0.0)
    with_free_blocks = replace(profile, **free)

    def cost_of_a_block(layer: Case, readers: int) -> float:
        context = (prefix + 1) * BLOCK_SIZE
        case = replace(layer, batch=readers, context=context, shared=prefix / (prefix + 1))
        ms = _race(harness, case)
        once, each = (ms[way].median - ms["no prefix"].median for way in ("once", "per reader"))
        if min(once, each) <= 0:
            return np.nan
        # The model of time prices the merge apart.
        time = layer_time(case, with_free_blocks, by_sdpa)
        merge = time.of_part(DecodeShape(readers, 0, 0, shared=prefix)) / time.widest.sliced_block
        return (once / each * readers * prefix * profile.gathered_block_cost - merge) / prefix

    progress = tqdm(layers, "Prefixes", leave=False, disable=None)
    found = np.array([[cost_of_a_block(layer, n) for n in counts] for layer in progress])
    if (np.isnan(found).mean(0) > 0.5).any():
        return {}
    medians = np.nanmedian(found, 0)
    points = ", ".join(f"{cost:.2f} at {n}" for n, cost in zip(counts, medians, strict=True))
    source = (
        f"a line through the cost of a block in a prefix of {prefix}, by its readers: {points}. "
        f"Each is the median of {len(layers)} shapes"
    )
    costs = [Measured(round(cost, 4), source) for cost in _line(counts, medians)]
    return dict(zip(keys, costs, strict=True))


def _line(readers: tuple[int, ...], costs: np.ndarray) -> tuple[float, float]:
    """Its intercept and slope, at least 0. Few readers weigh most: there the choice is close."""
    weights = 1 / np.array(readers)
    slope = max(0.0, float(np.polyfit(readers, costs, 1, w=weights**0.5)[0]))
    return max(0.0, float(np.average(costs - slope * np.array(readers), weights=weights))), slope


def _race(harness: Harness, case: Case) -> dict[str, Timing]:
    device = harness.device.torch_device
    shared = Workload(case, device)
    tails = Workload(replace(case, context=BLOCK_SIZE, shared=0), device)
    ways = {"once": True, "per reader": False}
    rivals = {name: shared.paged("portable", sharing=x) for name, x in ways.items()}
    rivals = shared.verified(harness, rivals)
    rivals |= tails.verified(harness, {"no prefix": tails.paged("portable", "gather")})
    return harness.race(rivals)
