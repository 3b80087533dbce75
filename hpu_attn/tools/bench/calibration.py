"""Measures a device's costs, and tries them on shapes that were not measured."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import numpy as np
from tqdm import tqdm

from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile, Provenance
from hpu_attn.tools.bench.cases import BLOCK_SIZE, MODELS, Case, model_of
from hpu_attn.tools.bench.constants import Constants, Figures, Measured, NotMeasured
from hpu_attn.tools.bench.crossover import crossover
from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.processor import processor_name
from hpu_attn.tools.bench.results import QUICK_MARK, Row, Timing, installed_versions, now
from hpu_attn.tools.bench.shared_fit import fit_shared
from hpu_attn.tools.bench.table import listed
from hpu_attn.tools.bench.workload import Workload

_FRAGMENTATIONS = (1.0, 1.25, 2.0)


@dataclass
class Calibration:
    profile: Profile
    measured: list[str] = field(default_factory=list)  # keys of the model's constants
    kept: dict[str, str] = field(default_factory=dict)  # why each of the others was not measured
    has_fault: bool = False  # whether a probe raised or gave a wrong result


def calibrate(
    harness: Harness, base: Profile, dtypes: list[str], all_reduces: Mapping[int, float] | Exception
) -> Calibration:
    """Measure what can be measured of `base`. The other figures keep their values and sources.

    The rates are those of the last of `dtypes`. For `all_reduces`, see `Constants`.
    """
    result = Calibration(_with_block_costs(harness, base, dtypes), measured=["bandwidth_gb_s"])
    measurements = Constants(harness, dtypes[-1], all_reduces).in_order()
    for keys, measure in tqdm(measurements.items(), "Rates", leave=False, disable=None):
        try:
            result.profile = _with_figures(result.profile, measure(result.profile))
            result.measured += keys
        except NotMeasured as reason:
            result.kept |= dict.fromkeys(keys, str(reason))
        except Exception as error:  # Whatever a runtime raises must not cost the other figures.
            cause = " ".join(f"FAILED with {type(error).__name__}: {error}".split())
            result.kept |= dict.fromkeys(keys, cause.removesuffix("."))
            result.has_fault = True
    # It comes last, since the model prices a part of it by the constants above.
    layers = [Case(model, dtype) for model, dtype in product(MODELS, dtypes)]
    result.profile = _with_figures(result.profile, fit_shared(harness, result.profile, layers))
    return result


def _with_block_costs(harness: Harness, base: Profile, dtypes: list[str]) -> Profile:
    """`base`, with its costs of blocks and its bandwidth measured on the portable kernel.

    A gathered block costs as many sliced ones as the fragmentation at which the paths tie.
    Measuring that tie, not each path's time per block, leaves out what both paths pay alike.
    """
    sizes = [(8, 2048), (32, 1024)] if harness.on_cpu else [(32, 4096), (128, 2048)]
    sizes = [(4, 1024)] if harness.quick else sizes
    cases = [Case(model, dtype, *size) for model, dtype, size in product(MODELS, dtypes, sizes)]
    ties = [_tie(harness, case) for case in tqdm(cases, "Paths", leave=False, disable=None)]
    usable = [tie for tie in ties if tie > 0]
    if len(usable) < len(ties) / 2:
        raise InputError(
            "The timings are too noisy to calibrate from. Stop other work, or raise --repeats."
        )
    largest = max(cases, key=lambda case: case.kv_bytes)
    read = harness.race({"read": harness.as_served(_workload(harness, largest).read)})["read"]
    measured = {
        "gathered_block_cost": Measured(
            round(float(np.median(usable)), 3),
            f"the span at which the paths tie, as the median of {len(usable)} shapes, "
            f"from {min(usable):.2f} to {max(usable):.2f}",
        ),
        "sliced_block_cost": Measured(1.0, "the unit of the other costs"),
        "bandwidth_gb_s": Measured(
            float(f"{largest.kv_bytes / read.median / 1e6:.3g}"),
            f"one pass over {largest.kv_bytes >> 20} MiB",
        ),
    }
    record = _record(harness, dtypes, sizes)
    return _with_figures(replace(base, calibration=record), measured)


def try_unmeasured(harness: Harness, profile: Path, dtypes: list[str]) -> Iterator[Row]:
    """The path that the saved profile picks, beside the better one, on other shapes."""
    shapes = [
        (3, 2560, 1.05, 0),
        (12, 1280, 1.15, 0),
        (24, 768, 1.45, 0),
        (48, 512, 2.6, 0),
        (20, 1536, 1.1, 0.25),
    ]
    for workload in _workloads(harness, dtypes, shapes):
        ms = _race(harness, workload)
        _, plan = workload.planned("portable", profile=profile)
        yield _choice(workload, ms, plan.path)


def try_sharing(harness: Harness, profile: Path, dtypes: list[str]) -> Iterator[Row]:
    """Whether the saved profile reads a prefix once, beside the better way, on other shapes."""
    for workload in _workloads(harness, dtypes, [(3, 1536, 1, 0.75), (12, 2560, 1, 0.9)]):
        ways = {"once": True, "per reader": False}
        rivals = {name: workload.paged("portable", sharing=x) for name, x in ways.items()}
        ms = harness.race(workload.verified(harness, rivals))
        _, plan = workload.planned("portable", "gather", profile)
        yield _choice(
            workload, ms, "once" if plan.blocks_read < workload.tables.size else "per reader"
        )


def _tie(harness: Harness, case: Case) -> float:
    workloads = (_workload(harness, replace(case, fragmentation=x)) for x in _FRAGMENTATIONS)
    races = [_race(harness, workload) for workload in workloads]
    # Each race ran at another time, so only the ratios within one are free of drift.
    ratios = [ms["contiguous"].median / ms["gather"].median for ms in races]
    return crossover(_FRAGMENTATIONS, [1.0], ratios)


def _record(harness: Harness, dtypes: list[str], sizes: list[tuple[int, int]]) -> dict[str, str]:
    """How and where the profile was measured."""
    heads = (f"{x.head_counts} of size {x.head_size}" for x in map(model_of, MODELS))
    return {
        "date": now(),
        "device": harness.device.runtime.profile_name(),
        "processor": processor_name(),
        "set_up": listed(harness.hardware()),
        "software": listed(installed_versions()),
        "method": f"the portable kernel, in medians of {harness.repeats} calls"
        + f" {QUICK_MARK}" * harness.quick,
        "dtypes": ", ".join(dtypes),
        "heads": ", ".join(heads),
        "sizes": ", ".join(f"{batch} x {context}" for batch, context in sizes)
        + f" tokens, in blocks of {BLOCK_SIZE}",
    }


def _with_figures(profile: Profile, measured: Figures) -> Profile:
    record = profile.calibration
    where = record["processor" if record["device"] == "cpu" else "device"]
    how = f"hpu-attn calibrate{' --quick' * (QUICK_MARK in record['method'])} on {where}"
    sources = {key: Provenance("measured", f"{how}; {text}") for key, (_, text) in measured.items()}
    values: dict = {key: value for key, (value, _) in measured.items()}
    return replace(profile, **values, provenance={**profile.provenance, **sources})


def _choice(workload: Workload, ms: dict[str, Timing], chosen: str) -> Row:
    loss = ms[chosen].median / min(timing.median for timing in ms.values())
    return Row(workload.case.described("queries") | {"auto": chosen}, ms, {"auto/best": loss})


def _workloads(harness: Harness, dtypes: list[str], shapes: list) -> Iterator[Workload]:
    every = [*product(MODELS, dtypes, shapes[: 1 if harness.quick else None])]
    for model, dtype, shape in tqdm(every, "Checking", leave=False, disable=None):
        yield _workload(harness, Case(model, dtype, *shape))


def _workload(harness: Harness, case: Case) -> Workload:
    return Workload(case, harness.device.torch_device)


def _race(harness: Harness, workload: Workload) -> dict[str, Timing]:
    rivals = {path: workload.paged("portable", path) for path in ("gather", "contiguous")}
    return harness.race(workload.verified(harness, rivals))
