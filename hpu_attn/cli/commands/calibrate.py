"""Measure this device's costs, and write a profile for HPU_ATTN_PROFILE."""

import argparse
import shlex
from pathlib import Path
from statistics import mean

from hpu_attn.bench.table import table
from hpu_attn.cli import measuring
from hpu_attn.profiles import load_profile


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

    from hpu_attn.bench.calibration import calibrate, try_unmeasured

    dtypes = (
        [args.dtype] if args.dtype else ["float32", "bfloat16"] if harness.on_cpu else ["bfloat16"]
    )
    profile = calibrate(harness, load_profile(harness.device.runtime.profile_name()), dtypes)
    args.output.write_text(profile.to_yaml(), encoding="utf-8")
    rows = list(try_unmeasured(harness, args.output.resolve(), dtypes))
    loss = mean(row.figures["auto/best"] for row in rows) - 1
    print(
        table("Shapes that were not measured, in ms", rows),
        f"\nA gathered block costs {profile.gathered_block_cost} sliced ones.",
        f"On these shapes auto is on average {loss:.1%} slower than the better forced path.",
        f"To use the profile: export HPU_ATTN_PROFILE={shlex.quote(str(args.output.resolve()))}",
        sep="\n",
    )
