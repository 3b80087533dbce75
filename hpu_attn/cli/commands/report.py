"""Run doctor, calibrate and the benchmarks, and leave one folder to attach to a report."""

import argparse
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from hpu_attn.cli import measuring
from hpu_attn.cli.commands import bench, calibrate, doctor
from hpu_attn.config.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("hpu-attn-report"),
        metavar="FOLDER",
        help="a new or empty one; default: %(default)s",
    )
    measuring.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    folder: Path = args.output
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"--output {folder} exists and is not an empty folder. Name a new one.")
    folder.mkdir(parents=True, exist_ok=True)
    device = ["--device", args.device] if args.device else []
    timing = [*device, "--repeats", str(args.repeats)]
    if args.quick:
        timing.append("--quick")
    if args.threads:
        timing += ["--threads", str(args.threads)]

    def benchmark() -> list[str]:
        generation = measuring.open_harness(args).device.runtime.profile_name()
        plots = [f"--plots={folder}"] if find_spec("matplotlib") else []
        files = [f"--output={folder / 'bench.json'}", *plots]
        return ["sweep", "prefill", "--generation", generation, *timing, *files]

    all_reduces = _time_ranks(args)
    calibration = _parsed(calibrate, [*timing, f"--output={folder / 'profile.yaml'}"])
    steps: dict[str, Callable[[], int | None]] = {
        "doctor.json": lambda: doctor.run(_parsed(doctor, ["--json", *device])),
        "calibrate.txt": lambda: calibrate.run_after(all_reduces, calibration),
        "bench.txt": lambda: bench.run(_parsed(bench, benchmark())),
    }
    for suite in bench.ESTIMATED_SUITES:  # Each has its own files, so a failure costs no other.
        flags = [suite, *timing, f"--output={folder / suite}.json"]
        steps[f"{suite}.txt"] = partial(bench.run, _parsed(bench, flags))
    lines = []
    failed = False
    for file, step in steps.items():
        print(f"Writing {folder / file}", file=sys.stderr)
        ok = _run(step, folder / file)
        lines.append(f"{Path(file).stem}: {'done' if ok else 'FAILED'}, see {file}")
        failed |= not ok
        (folder / "summary.txt").write_text("\n".join(lines) + "\n")  # It survives a crash.
    print(*lines, f"Attach the folder {folder} to your report.", sep="\n")
    return int(failed)


def _time_ranks(args: argparse.Namespace) -> Mapping[int, float] | Exception:
    """It comes first, since this process keeps its card from `doctor` on."""
    try:
        return calibrate.time_ranks(args)
    except Exception as error:  # A broken installation is for `doctor` to describe.
        return error


def _parsed(command: ModuleType, flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(flags)


def _run(step: Callable[[], int | None], file: Path) -> bool:
    """In this process, which holds the card. A failure is a finding, and stops nothing."""
    with file.open("w", encoding="utf-8", buffering=1) as output, redirect_stdout(output):
        try:
            return not step()
        except Exception:
            traceback.print_exc(file=output)
            return False
