"""Measure this device's costs, and write a profile for HPU_ATTN_PROFILE."""

import argparse
import shlex
from pathlib import Path
from statistics import mean

from hpu_attn.cli import measuring
from hpu_attn.config.profiles import Profile, load_profile
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.table import suite_table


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


def run(args: argparse.Namespace) -> None:
    measuring.prepare_output(args.output)
    harness = measuring.open_harness(args)

    from hpu_attn.tools.bench.calibration import calibrate, try_sharing, try_unmeasured

    dtypes = ["float32", "bfloat16"] if harness.on_cpu else ["bfloat16"]
    if args.dtype:
        dtypes = [args.dtype]
    profile = calibrate(harness, load_profile(harness.device.runtime.profile_name()), dtypes)
    file = args.output.resolve()
    file.write_text(profile.to_yaml(), encoding="utf-8")
    paths = list(try_unmeasured(harness, file, dtypes))
    prefixes = list(try_sharing(harness, file, dtypes))
    print(
        suite_table("Paths on shapes that were not measured, in ms", paths),
        suite_table("Prefixes on shapes that were not measured, in ms", prefixes),
        f"\nA gathered block costs {profile.gathered_block_cost} sliced ones.",
        f"On these shapes auto is on average {_loss(paths)} slower than the better forced path.",
        _shared_fit(profile),
        f"On these prefixes the planner's choice is on average {_loss(prefixes)} "
        "behind the better.",
        sep="\n",
    )
    if harness.on_cpu:
        print("These costs are the portable kernel's. The fused one keeps its own.")
    print(f"To use the profile: export HPU_ATTN_PROFILE={shlex.quote(str(file))}")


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
