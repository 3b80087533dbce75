"""An engine's limits, as arguments of the commands that need no engine."""

import argparse
from dataclasses import replace

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.cli.arguments import flag_of, positive

_NAMES = ("max_num_seqs", "max_model_len", "max_num_batched_tokens", "num_blocks")


def add_arguments(parser: argparse.ArgumentParser, defaults: Limits) -> None:
    for name in _NAMES:
        default = getattr(defaults, name)
        parser.add_argument(flag_of(name), type=positive, help=f"default: {default}")


def with_arguments(limits: Limits, args: argparse.Namespace) -> Limits:
    """Each argument that is given replaces its limit."""
    return replace(limits, **{name: getattr(args, name) for name in _NAMES if getattr(args, name)})


def notices(limits: Limits) -> list[str]:
    """One line if the cache is too small for the longest sequence, which vLLM would refuse."""
    if limits.longest_sequence == limits.max_model_len:
        return []
    return [
        f"No sequence of {limits.max_model_len} tokens fits in {limits.num_blocks} blocks of "
        f"{limits.block_size}, so these figures are for at most {limits.longest_sequence} tokens. "
        "Raise --num-blocks or lower --max-model-len."
    ]
