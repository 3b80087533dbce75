"""Measure this device's rates and costs, and write a profile for HPU_ATTN_PROFILE."""

import argparse
import shlex
from collections.abc import Mapping
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING

from hpu_attn.cli import arguments, measuring
from hpu_attn.config.profiles import Profile, load_profile
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.table import grid, suite_table

if TYPE_CHECKING:
    from hpu_attn.tools.bench.calibration import Calibration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("profile.yaml"),
        metavar="FILE",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="default: bfloat16, and on the CPU float32 too",
    )
    measuring.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    measuring.prepare_output(args.output)
    return run_after(time_ranks(args), args)


def time_ranks(args: argparse.Namespace) -> Mapping[int, float] | Exception:
    """Time all-reduces, or say why not. The ranks need the cards before this process takes one."""
    device = arguments.chosen_device(args)

    from hpu_attn.tools.bench.constants import NotMeasured
    from hpu_attn.tools.doctor.collective import NotTried, time_all_reduces
    from hpu_attn.tools.doctor.trials import CheckFailure

    try:
        return time_all_reduces(device, args.repeats)
    except NotTried as reason:
        return NotMeasured(str(reason))
    except CheckFailure as failure:
        return failure


def run_after(all_reduces: Mapping[int, float] | Exception, args: argparse.Namespace) -> int:
    """Measure the rest. The status is 1 if a probe failed, though the profile is still written."""
    from hpu_attn.device.registry import device_for
    from hpu_attn.tools.bench.calibration import calibrate, try_sharing, try_unmeasured
    from hpu_attn.tools.doctor.collective import take_card

    ranks_had_cards = not isinstance(all_reduces, Exception)
    take_card(device_for(arguments.chosen_device(args)), 0, is_patient=ranks_had_cards)
    harness = measuring.open_harness(args)

    dtypes = ["float32", "bfloat16"] if harness.on_cpu else ["bfloat16"]
    if args.dtype:
        dtypes = [args.dtype]
    shipped = load_profile(harness.device.runtime.profile_name())
    calibration = calibrate(harness, shipped, dtypes, all_reduces)
    profile = calibration.profile
    file = args.output.resolve()
    file.write_text(profile.to_yaml(), encoding="utf-8")
    paths = list(try_unmeasured(harness, file, dtypes))
    prefixes = list(try_sharing(harness, file, dtypes))
    print(
        suite_table("Paths on shapes that were not measured, in ms", paths),
        suite_table("Prefixes on shapes that were not measured, in ms", prefixes),
        _constants_table(shipped, calibration),
        f"\nA gathered block costs {profile.gathered_block_cost} sliced ones.",
        f"On these shapes auto is on average {_loss(paths)} slower than the better forced path.",
        _shared_fit(profile),
        f"On these prefixes the planner's choice is on average {_loss(prefixes)} "
        "behind the better.",
        sep="\n",
    )
    if harness.on_cpu:
        print("These costs of blocks are the portable kernel's. The fused one keeps its own.")
    if harness.quick:
        print("These were quick cases, so the figures mean little. Do not serve with them.")
    print(f"To use the profile: export HPU_ATTN_PROFILE={shlex.quote(str(file))}")
    return int(calibration.has_fault)


def _constants_table(shipped: Profile, calibration: "Calibration") -> str:
    rows = []
    for key in (*calibration.measured, *calibration.kept):
        before = getattr(shipped, key)
        row = {"figure": key, "shipped": str(before), "basis": shipped.provenance[key].basis}
        if key in calibration.measured:
            row["measured"] = str(getattr(calibration.profile, key))
        rows.append(row)
    table = grid(["figure", "shipped", "basis", "measured"], rows)
    lines = ["\nThe constants of the model of time\n", table, ""]
    for key, reason in calibration.kept.items():
        lines.append(f"{key} was NOT measured, and keeps its shipped value and basis: {reason}.")
    return "\n".join(lines).rstrip()


def _loss(rows: list[Row]) -> str:
    return f"{mean(row.figures['auto/best'] for row in rows) - 1:.1%}"


def _shared_fit(profile: Profile) -> str:
    for block, query in (
        (profile.shared_block_cost, profile.shared_query_cost),
        (profile.sdpa_shared_block_cost, profile.sdpa_shared_query_cost),
    ):
        if block is not None:
            return f"A shared block costs {block} sliced ones, and {query} more for each query."
    return (
        "Shared prefixes were NOT fitted: their timings are too noisy, so they keep the cost "
        "meter's counts. Stop other work, or raise --repeats."
    )
