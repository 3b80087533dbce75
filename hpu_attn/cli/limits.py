"""An engine's limits, as arguments of the commands that need no engine."""

import argparse

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.cli.arguments import positive

NAMES = ("max_num_seqs", "max_model_len", "max_num_batched_tokens", "num_blocks")


def add_arguments(parser: argparse.ArgumentParser, defaults: Limits) -> None:
    for name in NAMES:
        flag, default = f"--{name.replace('_', '-')}", getattr(defaults, name)
        parser.add_argument(flag, type=positive, default=default, help=f"default: {default}")


def sizes(args: argparse.Namespace) -> tuple[int, int, int, int]:
    """The first four arguments of `Limits`."""
    return args.max_num_seqs, args.max_model_len, args.max_num_batched_tokens, args.num_blocks


def notices(limits: Limits) -> list[str]:
    """One line if the cache is too small for the longest sequence, which vLLM would refuse."""
    if limits.longest_sequence == limits.max_model_len:
        return []
    return [
        f"No sequence of {limits.max_model_len} tokens fits in {limits.num_blocks} blocks of "
        f"{limits.block_size}, so these figures are for at most {limits.longest_sequence} tokens. "
        "Raise --num-blocks or lower --max-model-len."
    ]
