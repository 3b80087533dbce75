"""Steps in which a block has many readers, or none: shared prefixes, drafts and windows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from hpu_attn.attention.paged import PagedAttention
from hpu_attn.tools.bench.cases import BLOCK_SIZE, DTYPES, Case
from hpu_attn.tools.bench.floors import floor_rivals
from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.workload import Workload


def prefixes(harness: Harness) -> Iterator[Row]:
    """Requests of which more and more is a common prefix: read once, and for each reader."""
    batch, blocks = (8, 4) if harness.quick else (64, 34)
    kernel = harness.kernels[0]
    for dtype in DTYPES[harness.quick :]:
        for shared in (0, 3) if harness.quick else (0, 8, 16, 24, 32):
            case = Case(
                dtype=dtype, batch=batch, context=blocks * BLOCK_SIZE, shared=shared / blocks
            )
            workload = Workload(case, harness.device.torch_device)
            rivals = {
                "once": workload.paged(kernel),
                "per reader": workload.paged(kernel, sharing=False),
            }
            ms = harness.race(workload.verified(harness, rivals))
            described = {"kernel": kernel} | case.described("fragmentation", "queries")
            yield Row.with_ratios(described, ms, "per reader/once")


def drafts(harness: Harness) -> Iterator[Row]:
    """A decode with drafts, beside the same step with none, and beside the larger of its floors."""
    case = Case(batch=2, context=256) if harness.quick else Case(context=2048)
    plain = Workload(case, harness.device.torch_device)
    for count in (3,) if harness.quick else (1, 3, 7):
        drafted = Workload(replace(case, queries=1 + count), harness.device.torch_device)
        for kernel in harness.kernels:
            rivals = plain.verified(harness, {"plain": plain.paged(kernel)})
            rivals |= drafted.verified(harness, {"drafted": drafted.paged(kernel)})
            floors = floor_rivals(drafted) if kernel == "fused" else {}
            described = {"kernel": kernel, "drafts": count} | case.sizes()
            row = Row.with_ratios(described, harness.race(rivals | floors), "drafted/plain")
            if floors:
                floor = max(row.ms[name].median for name in floors)
                row.figures["drafted/floor"] = row.ms["drafted"].median / floor
            yield row


def windows(harness: Harness) -> Iterator[Row]:
    """A layer with a window: by its own plan, and by a full layer's."""
    case, window = (
        (Case(batch=2, context=512), 128) if harness.quick else (Case(context=8192), 1024)
    )
    workload = Workload(case, harness.device.torch_device)
    cache = workload.cache
    lengths = [case.context] * case.batch
    for kernel in harness.kernels:
        layer = partial(PagedAttention, cache.layout, workload.heads, kernel=kernel)
        windowed = layer(sliding_window=window)
        rivals = {}
        for name, planner in (("own plan", windowed), ("full plan", layer())):
            plan = planner.plan(workload.tables, lengths)
            rivals[name] = harness.as_served(partial(windowed.run, workload.query, cache, plan))
            workload.check(name, rivals[name](), window=window)
        described = {"kernel": kernel, "window": window} | case.sizes()
        yield Row.with_ratios(described, harness.race(rivals), "full plan/own plan")
