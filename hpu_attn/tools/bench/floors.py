"""The CPU's fused decode beside its two floors: reading the KV, and its multiply-adds."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from hpu_attn import native
from hpu_attn.tools.bench.cases import DTYPES, Case
from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.processor import l2_bytes, last_level_bytes
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.workload import Workload

_MODELS = ("llama3-8b", "llama3-70b-tp8")
_RATIOS = (
    "fused/read",
    "fused/arithmetic",
    "arithmetic/read",
    "in L2/read",
    "sdpa/fused",
    "fused/fp8",
)
_LEAST_BYTES = 2**28
_MOST_BYTES = 2**31


def floors(harness: Harness) -> Iterator[Row]:
    """The fused decode beside its floors, on KV beyond the CPU's caches and at batch 1."""
    # The FP8 rival has half as many bytes, which are still four times the caches.
    kv_bytes = min(max(8 * (last_level_bytes() or 0), _LEAST_BYTES), _MOST_BYTES)
    for model, dtype in product(_MODELS, DTYPES):
        one = Case(model, dtype, 1, 256 if harness.quick else 4096)
        batch = 2 if harness.quick else -(-kv_bytes // one.kv_bytes)
        yield _row(harness, replace(one, batch=batch))
        if not harness.quick:
            yield _row(replace(harness, repeats=5 * harness.repeats), replace(one, context=1024))


def kv_over_caches(case: Case) -> dict[str, float]:
    """Up to about 1, a read comes from the CPU's caches, and is not the limit that memory sets."""
    caches = last_level_bytes()
    distinct = case.distinct_blocks * case.block_size * case.token_bytes
    return {"kv_over_caches": distinct / caches} if caches else {}


def floor_rivals(workload: Workload) -> dict[str, Callable[[], Any]]:
    case = workload.case
    layer = case.layer
    count = 2 * case.batch * case.queries * case.context * layer.heads * layer.head_size
    build = native.build() or "baseline"
    return {
        "read": workload.read,
        "arithmetic": partial(native.multiply_adds, count, torch.get_num_threads(), build),
    }


def _row(harness: Harness, case: Case) -> Row:
    device = harness.device.torch_device
    workload = Workload(case, device)
    checked = {"fused": (workload, workload.paged("fused")), "sdpa": (workload, workload.sdpa)}
    if case.dtype == "bfloat16":
        narrow = Workload(replace(case, dtype="fp8"), device)
        checked["fp8"] = narrow, narrow.paged("fused")
    figures = kv_over_caches(case)
    if l2 := l2_bytes():
        small = Workload(_fitting(case, l2 // 2), device)
        times = case.context // small.case.context
        checked["in L2"] = small, small.paged("fused", sharing=False, times=times)
        figures["block_size_in_l2"] = small.case.block_size
    rivals = floor_rivals(workload)
    for name, (own, rival) in checked.items():
        own.check(name, rival())
        rivals[name] = rival
    described = case.sizes("model") | {"kv_mb": case.kv_bytes >> 20}
    row = Row.with_ratios(described, harness.race(rivals), *_RATIOS)
    row.figures.update(figures)
    return row


def _fitting(case: Case, room: int) -> Case:
    """Its sequences all have the same few blocks, which take `room` bytes at most."""
    context = case.context
    while context > 1 and context * case.token_bytes > room:
        context //= 2
    return replace(case, context=context, shared=1.0, block_size=min(case.block_size, context))
