"""Arguments that several commands take."""

import argparse
import os

from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.device import habana

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def flag_of(name: str) -> str:
    """The flag that argparse stores under this name."""
    return f"--{name.replace('_', '-')}"


def positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from 1 to {2**31 - 1}")
    return int(text)


def sizes(text: str) -> list[int]:
    words = text.replace(",", " ").split() or [text]
    if any(word.startswith("0") for word in words[1:]):
        raise argparse.ArgumentTypeError(f"{text!r} must list sizes as in 1024,4096")
    return [positive(word) for word in words]


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("cpu", "hpu"),
        help="default: HPU_ATTN_DEVICE, or else hpu where Habana's runtime is installed",
    )


def chosen_device(args: argparse.Namespace) -> str:
    """Also checks the flags and the profile, so that a mistake shows before a slow start.

    Call it before torch is imported: it sets the mode of Habana's runtime.
    """
    settings = Settings.from_env()
    if settings.profile:
        load_profile(settings.profile)
    device = args.device or settings.device or ("hpu" if habana.is_installed() else "cpu")
    if device == "hpu":
        habana.check_installation()
        habana.configure()
    return device


def add_graphs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--graphs", action="store_true", help="warm up and replay graphs (the default on a Gaudi)"
    )


def apply_graphs(args: argparse.Namespace) -> None:
    if args.graphs:
        os.environ["HPU_ATTN_GRAPHS"] = "true"  # The workers read it there.
