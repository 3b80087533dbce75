"""Block placement, on seeded traces through vLLM's own block manager."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
from tqdm import tqdm

from hpu_attn.attention.planning.placement import BlockRemapping
from hpu_attn.config.settings import Settings
from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.results import Row
from hpu_attn.vllm_plugin.probes.traces import TraceReplay, Traffic

TRACES = {
    "steady": Traffic(arrivals_per_step=0.3),
    "bursty": Traffic(arrivals_per_step=0.25, burst=40),
    "low load": Traffic(arrivals_per_step=0.02),
    # Nearly all the time, every free block is a cached one.
    "low load, full cache": Traffic(arrivals_per_step=0.02, num_blocks=256),
    "shared prefixes": Traffic(arrivals_per_step=0.3, prefixes=6),
    "preemption": Traffic(arrivals_per_step=0.3, num_blocks=500),
}


def placement(harness: Harness) -> Iterator[Row]:
    """Blocks in the span per distinct block in use, summed over all steps, before padding."""
    for (name, traffic), caching in tqdm([*product(TRACES.items(), (False, True))], leave=False):
        requests = traffic.requests // (4 if harness.quick else 1)
        yield replayed(name, replace(traffic, requests=requests), caching)


def replayed(name: str, traffic: Traffic, caching: bool) -> Row:
    replay = TraceReplay(traffic, caching)
    remapping = BlockRemapping(traffic.num_blocks, caching, Settings.from_env().defrag_threshold)
    steps = []
    for in_use, fresh in replay.steps():
        copies = len(remapping.arrange(in_use, fresh).sources)
        spans = remapping.physical[in_use].max() + 1, in_use.max() + 1
        steps.append((*spans, int(np.count_nonzero(np.bincount(in_use))), copies, len(fresh)))
    span, unplaced_span, used, copied, new = np.sum(steps, 0).tolist()
    return Row(
        {"trace": name, "prefix_caching": caching, "preemptions": replay.preemptions},
        figures={
            "span_unplaced": unplaced_span / used,
            "span": span / used,
            "copies_per_new_block": copied / new,
        },
    )
