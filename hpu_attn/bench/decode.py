"""Decode beside its rivals: at one reference point, and across a sweep."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from torch import Tensor
from tqdm import tqdm

from hpu_attn.bench.harness import Harness, threads
from hpu_attn.bench.peer import host_decode, installed_flat_pa
from hpu_attn.bench.results import Row, Timing
from hpu_attn.bench.workload import DTYPES, MODELS, PATH_FLAGS, Case, Workload
from hpu_attn.compat import flat_pa

RATIOS = (
    "gather/contiguous",
    "sdpa/fused",
    "fused/read",
    "peer/gather",
    "peer/contiguous",
    "peer/drop-in",
)


def reference(harness: Harness) -> Iterator[Row]:
    """Batch 16, 32/8 heads of size 128 and context 1024, on 1 and 2 threads."""
    for dtype in DTYPES:
        case = Case(dtype=dtype, batch=2 if harness.quick else 16)
        workload = Workload(case, harness.device.torch_device)
        for count in (1, 2):
            with threads(count):
                ms = _race(harness, workload, ("gather", "contiguous"))
            yield Row.with_ratios({"dtype": dtype, "threads": count}, ms, *RATIOS)


def sweep_cases(on_cpu: bool, quick: bool = False) -> list[Case]:
    """One factor at a time, around a base case for each model and dtype."""
    changes: dict[str, list] = {
        "fragmentation": [1.25, 1.5, 2.0, 3.0] if not quick else [2.0],
        "shared": [0.5],
        "batch": [1, 64] if on_cpu else [1, 16, 128, 256],
        "context": [256, 4096] if on_cpu else [256, 1024, 8192],
    }
    base = Case() if on_cpu else Case(batch=64, context=2048)
    if quick:
        base, changes["batch"], changes["context"] = Case(batch=2, context=256), [1], []
    cases = []
    for model, dtype in product(list(MODELS)[: 1 if quick else None], DTYPES):
        cases.append(replace(base, model=model, dtype=dtype))
        centre = cases[-1]
        cases += [replace(centre, **{key: x}) for key, values in changes.items() for x in values]
    return cases


def sweep(harness: Harness) -> Iterator[Row]:
    """Batch, context, fragmentation, shared prefixes and dtype, for real models' heads."""
    for case in tqdm(sweep_cases(harness.on_cpu, harness.quick), "sweep", leave=False):
        ms = _race(harness, Workload(case, harness.device.torch_device), tuple(PATH_FLAGS))
        yield sweep_row(case, ms)


def sweep_row(case: Case, ms: dict[str, Timing]) -> Row:
    row = Row.with_ratios(case.described("queries") | {"kv_mb": case.kv_bytes >> 20}, ms, *RATIOS)
    row.figures["auto/best"] = ms["auto"].median / min(ms["gather"].median, ms["contiguous"].median)
    return row


def _race(harness: Harness, workload: Workload, paths: tuple[str, ...]) -> dict[str, Timing]:
    """The paths are the portable kernel's. The fused kernel reads blocks in place on either."""
    rivals: dict[str, Callable[[], Tensor]] = {}
    if "fused" in harness.kernels:
        rivals["fused"] = workload.paged("fused")[0]
    rivals |= {path: workload.paged("portable", path)[0] for path in paths}
    rivals["sdpa"] = workload.sdpa
    if theirs := installed_flat_pa():
        rivals |= {"peer": host_decode(theirs, workload), "drop-in": host_decode(flat_pa, workload)}
    rivals = {name: harness.as_served(rival) for name, rival in rivals.items()}
    for name, rival in rivals.items():
        workload.check(name, rival(), slack=4 if name == "peer" else 1)  # It rounds its logits.
    return harness.race(rivals | {"read": harness.as_served(workload.read)})
