"""An engine's limits, as arguments of the commands that need no engine."""

import argparse

from hpu_attn.cli.arguments import positive
from hpu_attn.planning.buckets.limits import Limits

_NAMES = ("max_num_seqs", "max_model_len", "max_num_batched_tokens", "num_blocks")


def add_arguments(parser: argparse.ArgumentParser, defaults: Limits) -> None:
    for name in _NAMES:
        spellings = f"--{name.replace('_', '-')}", f"--{name}"  # vLLM takes either.
        default = getattr(defaults, name)
        parser.add_argument(*spellings, type=positive, default=default, help=f"default: {default}")


def sizes(args: argparse.Namespace) -> tuple[int, int, int, int]:
    """The first four arguments of `Limits`."""
    return args.max_num_seqs, args.max_model_len, args.max_num_batched_tokens, args.num_blocks
