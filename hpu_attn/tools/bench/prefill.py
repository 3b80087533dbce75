"""Prefill's speed, and how time and memory grow."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from hpu_attn.tools.bench.cases import DTYPES, MODELS, Case
from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.workload import Workload


def prefill(harness: Harness) -> Iterator[Row]:
    """A whole prompt, beside causal SDPA."""
    for model, dtype, tokens in product(MODELS, DTYPES, [128] if harness.quick else [256, 2048]):
        case = Case(model, dtype, 1, tokens, queries=tokens)
        workload = Workload(case, harness.device.torch_device)
        rivals = {kernel: workload.paged(kernel) for kernel in harness.kernels}
        fewer = replace(harness, repeats=min(harness.repeats, 5)) if tokens > 256 else harness
        ms = fewer.race(workload.verified(harness, rivals | {"sdpa": workload.sdpa}))
        described = case.sizes("batch", "context") | {"tokens": tokens}
        yield Row.with_ratios(described, ms, "fused/sdpa", "portable/sdpa")


def scaling(harness: Harness) -> Iterator[Row]:
    """Ten times the batch or the context. Memory is the peak beyond the cache."""
    small = Case(batch=1, context=128) if harness.quick else Case(batch=16, context=1024)
    chunk = replace(small, batch=1, queries=128)
    for phase, case, axis in (
        ("decode", small, "batch"),
        ("decode", small, "context"),
        ("prefill", chunk, "context"),
    ):
        cases = {"1x": case, "10x": replace(case, **{axis: 10 * getattr(case, axis)})}
        workloads = {size: Workload(x, harness.device.torch_device) for size, x in cases.items()}
        for kernel in harness.kernels:
            rivals = {size: workload.paged(kernel) for size, workload in workloads.items()}
            for size, rival in rivals.items():
                workloads[size].check(kernel, rival())
            described = {"phase": phase, "grown": axis, "kernel": kernel}
            described |= case.described("fragmentation", "shared")
            row = Row.with_ratios(described, harness.race(rivals), "10x/1x")
            for size, rival in rivals.items():
                row.figures[f"mb_{size}"] = harness.device.memory.peak(rival) / 2**20  # type: ignore[arg-type]
            yield row


def memory(harness: Harness) -> Iterator[Row]:
    """The last chunk of a long prompt: its peak memory beyond the cache."""
    context, queries = (1024, 64) if harness.quick else (32768, 2048)
    case = Case(batch=1, context=context, queries=queries)
    workload = Workload(case, harness.device.torch_device)
    for kernel in harness.kernels:
        run = workload.paged(kernel)
        outputs: list = []
        peak = harness.device.memory.peak(lambda: outputs.append(run()))  # noqa: B023
        workload.check(kernel, outputs[0])
        figures = {"peak_mb": peak / 2**20, "cache_mb": case.kv_bytes / 2**20}
        yield Row({"kernel": kernel, **case.sizes("batch"), "chunk": queries}, figures=figures)
