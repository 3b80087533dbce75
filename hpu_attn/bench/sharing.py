"""Steps in which a block has many readers, or none: shared prefixes, drafts and windows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from hpu_attn.attention import PagedAttention
from hpu_attn.bench.harness import Harness
from hpu_attn.bench.results import Row
from hpu_attn.bench.workload import BLOCK_SIZE, DTYPES, Case, Workload


def prefixes(harness: Harness) -> Iterator[Row]:
    """64 requests of 34 blocks, of which more and more are a common prefix."""
    batch, blocks = (8, 4) if harness.quick else (64, 34)
    kernel = harness.kernels[0]
    for dtype in DTYPES[harness.quick :]:
        for shared in (0, 3) if harness.quick else (0, 8, 16, 24, 32):
            case = Case(
                dtype=dtype, batch=batch, context=blocks * BLOCK_SIZE, shared=shared / blocks
            )
            workload = Workload(case, harness.device.torch_device)
            rivals = {
                "once": harness.as_served(workload.paged(kernel)[0]),
                "per reader": harness.as_served(workload.paged(kernel, sharing=False)[0]),
            }
            for name, rival in rivals.items():
                workload.check(name, rival())
            described = {"kernel": kernel, "dtype": dtype, "shared": round(shared / blocks, 2)}
            yield Row.with_ratios(described, harness.race(rivals), "per reader/once")


def drafts(harness: Harness) -> Iterator[Row]:
    """16 sequences of 2,048 tokens with drafts, beside the same step with none."""
    plain = Case(batch=2, context=256) if harness.quick else Case(context=2048)
    for kernel in harness.kernels:
        for count in (3,) if harness.quick else (1, 3, 7):
            rivals = {}
            for name, case in (("plain", plain), ("drafted", replace(plain, queries=1 + count))):
                workload = Workload(case, harness.device.torch_device)
                rivals[name] = harness.as_served(workload.paged(kernel)[0])
                workload.check(name, rivals[name]())
            described = {"kernel": kernel, "drafts": count}
            yield Row.with_ratios(described, harness.race(rivals), "drafted/plain")


def windows(harness: Harness) -> Iterator[Row]:
    """A layer with a window of 1,024 at 8,192 tokens: by its own plan, and by a full layer's."""
    case, window = (
        (Case(batch=2, context=512), 128) if harness.quick else (Case(context=8192), 1024)
    )
    workload = Workload(case, harness.device.torch_device)
    cache, lengths = workload.cache, [case.context] * case.batch
    for kernel in harness.kernels:
        layer = partial(PagedAttention, cache.layout, workload.heads, kernel=kernel)
        windowed, rivals = layer(sliding_window=window), {}
        for name, planner in (("own plan", windowed), ("full plan", layer())):
            plan = planner.plan(workload.tables, lengths)
            rivals[name] = harness.as_served(partial(windowed.run, workload.query, cache, plan))
            workload.check(name, rivals[name](), window=window)
        yield Row.with_ratios({"kernel": kernel}, harness.race(rivals), "full plan/own plan")
