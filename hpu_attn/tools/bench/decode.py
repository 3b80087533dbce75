"""Decode beside its rivals: at one reference point, and across a sweep."""

from collections.abc import Callable, Iterator

from torch import Tensor
from tqdm import tqdm

from hpu_attn.tools.bench.cases import DTYPES, Case
from hpu_attn.tools.bench.estimate import layer_time, planned_decode
from hpu_attn.tools.bench.floors import kv_over_caches
from hpu_attn.tools.bench.harness import Harness, threads
from hpu_attn.tools.bench.peer import has_fused_softmax, peer_rivals
from hpu_attn.tools.bench.question import sweep_cases
from hpu_attn.tools.bench.results import Row, Timing
from hpu_attn.tools.bench.sweep_rows import RATIOS, sweep_row
from hpu_attn.tools.bench.workload import PATH_FLAGS, Workload


def reference(harness: Harness) -> Iterator[Row]:
    """One decode beside its rivals, on 1 and 2 threads."""
    for dtype in DTYPES:
        case = Case(dtype=dtype, batch=2 if harness.quick else 16)
        workload = Workload(case, harness.device.torch_device)
        for count in (1, 2):
            with threads(count):
                ms = _race(harness, workload, ("gather", "contiguous"))
            row = Row.with_ratios(case.sizes() | {"threads": count}, ms, *RATIOS)
            yield _labelled(harness, workload, row)


def sweep(harness: Harness) -> Iterator[Row]:
    """The two paths, by batch, context, fragmentation and shared prefix."""
    cases = sweep_cases(harness.on_cpu, harness.quick, harness.question)
    for case in tqdm(cases, "sweep", leave=False, disable=None):
        workload = Workload(case, harness.device.torch_device)
        ms = _race(harness, workload, tuple(PATH_FLAGS))
        _, plan = workload.planned("portable")
        yield _labelled(harness, workload, sweep_row(case, ms, plan.path))


def peer(harness: Harness) -> Iterator[Row]:
    """Our decode beside the peer's with its fused softmax on, and beside the model's estimate."""
    sizes = ((1, 1024), (16, 1024)) if harness.on_cpu else ((1, 1024), (64, 2048), (256, 1024))
    for batch, context in ((2, 256),) if harness.quick else sizes:
        case = Case(batch=batch, context=context)
        workload = Workload(case, harness.device.torch_device)
        with peer_rivals(workload) as peers:
            rivals = workload.verified(harness, {"ours": workload.paged("portable")} | peers)
            ms = harness.race(rivals, queued=harness.queue_length)
        time = layer_time(case, harness.profile, harness.device.ops.hpu is not None)
        estimate = time.of_part(planned_decode(case, time, contiguous=None))
        row = Row.with_ratios(case.sizes(), ms, "peer/ours", "peer/drop-in")
        if not peers:
            row.figures["peer_installed"] = 0
        yield _labelled(harness, workload, row.with_estimates({"ours": estimate}))


def _labelled(harness: Harness, workload: Workload, row: Row) -> Row:
    if harness.on_cpu:
        row.figures.update(kv_over_caches(workload.case))
    if "peer" in row.ms:
        row.figures["peer_fused_softmax"] = float(has_fused_softmax(workload))
    return row


def _race(harness: Harness, workload: Workload, paths: tuple[str, ...]) -> dict[str, Timing]:
    """The paths are the portable kernel's. The fused kernel reads blocks in place on either."""
    rivals: dict[str, Callable[[], Tensor]] = {}
    if "fused" in harness.kernels:
        rivals["fused"] = workload.paged("fused")
    rivals |= {path: workload.paged("portable", path) for path in paths}
    rivals["sdpa"] = workload.sdpa
    with peer_rivals(workload) as peers:
        rivals = workload.verified(harness, rivals | peers)
        return harness.race(rivals | {"read": harness.as_served(workload.read)})
