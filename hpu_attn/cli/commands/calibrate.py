"""Measure this device's costs, and write a profile for HPU_ATTN_PROFILE."""

import argparse
import shlex
from pathlib import Path
from statistics import mean

from hpu_attn.cli import measuring
from hpu_attn.config.profiles import Profile, load_profile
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

    dtypes = (
        [args.dtype] if args.dtype else ["float32", "bfloat16"] if harness.on_cpu else ["bfloat16"]
    )
    profile = calibrate(harness, load_profile(harness.device.runtime.profile_name()), dtypes)
    args.output.write_text(profile.to_yaml(), encoding="utf-8")
    paths, prefixes = (
        list(trial(harness, args.output.resolve(), dtypes))
        for trial in (try_unmeasured, try_sharing)
    )
    losses = [mean(row.figures["auto/best"] for row in rows) - 1 for rows in (paths, prefixes)]
    print(
        suite_table("Paths on shapes that were not measured, in ms", paths),
        suite_table("Prefixes on shapes that were not measured, in ms", prefixes),
        f"\nA gathered block costs {profile.gathered_block_cost} sliced ones.",
        f"On these shapes auto is on average {losses[0]:.1%} slower than the better forced path.",
        _shared_fit(profile),
        f"On these prefixes the planner's choice is on average {losses[1]:.1%} behind the better.",
        *["These costs are the portable kernel's. The fused one keeps its own."] * harness.on_cpu,
        f"To use the profile: export HPU_ATTN_PROFILE={shlex.quote(str(args.output.resolve()))}",
        sep="\n",
    )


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
