"""What `bench` and `calibrate` share: their arguments, and the harness that those describe."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from hpu_attn.cli import arguments
from hpu_attn.config.errors import InputError

if TYPE_CHECKING:
    from hpu_attn.tools.bench.harness import Harness


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_device(parser)
    parser.add_argument("--threads", type=arguments.positive, help="default: torch's")
    parser.add_argument(
        "--repeats", type=arguments.positive, default=9, help="default: %(default)s"
    )
    parser.add_argument("--quick", action="store_true", help="tiny cases, only to see it run")


def open_harness(args: argparse.Namespace, model: str = "") -> "Harness":
    name = arguments.chosen_device(args)  # before torch is imported

    import torch

    from hpu_attn.device.registry import device_for
    from hpu_attn.tools.bench.harness import Harness

    if args.threads:
        torch.set_num_threads(args.threads)
    return Harness(device_for(name), args.repeats, args.quick, model)


def prepare_output(file: Path) -> None:
    """Find out before measuring, not after, that a file cannot be written."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.is_dir():
        raise InputError(f"--output {file} is a folder. Name a file.")
    existed = file.exists()
    file.open("a").close()
    if not existed:
        file.unlink()
