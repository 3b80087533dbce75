"""Measures a device's costs, and tries them on shapes that were not measured."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from hpu_attn.bench.crossover import crossover
from hpu_attn.bench.harness import Harness
from hpu_attn.bench.results import Row, Timing, processor_name
from hpu_attn.bench.workload import MODELS, Case, Workload
from hpu_attn.errors import InputError
from hpu_attn.profiles import Profile, Provenance

_FRAGMENTATIONS = (1.0, 1.3, 2.0)


def calibrate(harness: Harness, base: Profile, dtypes: list[str]) -> Profile:
    """`base`, with its costs and bandwidth measured on the portable kernel.

    A gathered block costs as many sliced ones as the fragmentation at which the paths tie.
    Measuring that tie, not each path's time per block, leaves out what both paths pay alike.
    """
    sizes = (
        [(4, 1024)]
        if harness.quick
        else [(8, 2048), (32, 1024)]
        if harness.on_cpu
        else [(32, 4096), (128, 2048)]
    )
    ties, largest = [], Case(batch=0)
    for model, dtype, size in tqdm([*product(MODELS, dtypes, sizes)], "Measuring", leave=False):
        case = Case(model, dtype, *size)
        races = [
            _race(harness, _workload(harness, replace(case, fragmentation=f)))
            for f in _FRAGMENTATIONS
        ]
        gather, contiguous = (
            [ms[path].median for ms in races] for path in ("gather", "contiguous")
        )
        ties.append(crossover(_FRAGMENTATIONS, gather, contiguous))
        largest = max(largest, case, key=lambda x: x.kv_bytes)
    usable = [tie for tie in ties if tie > 0]
    if len(usable) < len(ties) / 2:
        raise InputError(
            "The timings are too noisy to calibrate from. Stop other work, or raise --repeats."
        )
    read = harness.race({"read": harness.as_served(_workload(harness, largest).read)})["read"]
    where = (
        f"{processor_name()}, {torch.get_num_threads()} threads" if harness.on_cpu else base.name
    )
    how = f"hpu-attn calibrate on {where}, torch {torch.__version__}, {' and '.join(dtypes)}"
    sources = {
        "gathered_block_cost": f"{how}; the median of {len(usable)} shapes, "
        f"from {min(usable):.2f} to {max(usable):.2f}",
        "sliced_block_cost": "The unit in which the gathered cost was measured",
        "bandwidth_gb_s": f"{how}; one pass over {largest.kv_bytes >> 20} MiB",
    }
    return replace(
        base,
        gathered_block_cost=round(float(np.median(usable)), 3),
        sliced_block_cost=1.0,
        bandwidth_gb_s=round(largest.kv_bytes / read.median / 1e6, 1),
        provenance={
            **base.provenance,
            **{key: Provenance("measured", text) for key, text in sources.items()},
        },
    )


def try_unmeasured(harness: Harness, profile: Path, dtypes: list[str]) -> Iterator[Row]:
    """The path that the saved profile picks, beside the better one, on other shapes."""
    shapes = [
        (3, 2560, 1.05, 0),
        (12, 1280, 1.15, 0),
        (24, 768, 1.45, 0),
        (48, 512, 2.6, 0),
        (20, 1536, 1.1, 0.25),
    ]
    for model, dtype, shape in tqdm(
        [*product(MODELS, dtypes, shapes[: 1 if harness.quick else None])], "Checking", leave=False
    ):
        workload = _workload(harness, Case(model, dtype, *shape))
        ms, (_, chosen) = _race(harness, workload), workload.paged("portable", profile=profile)
        loss = ms[chosen].median / min(timing.median for timing in ms.values())
        yield Row(workload.case.described("queries") | {"auto": chosen}, ms, {"auto/best": loss})


def _workload(harness: Harness, case: Case) -> Workload:
    return Workload(case, harness.device.torch_device)


def _race(harness: Harness, workload: Workload) -> dict[str, Timing]:
    rivals = {
        path: harness.as_served(workload.paged("portable", path)[0])
        for path in ("gather", "contiguous")
    }
    for name, rival in rivals.items():
        workload.check(name, rival())
    return harness.race(rivals)
