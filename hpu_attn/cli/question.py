"""The arguments with which a user asks `bench` about their own model."""

import argparse
from itertools import chain

from hpu_attn.cli.arguments import DEFAULT_MODEL, flag_of, positive, sizes
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile
from hpu_attn.tools.bench.cases import MODELS
from hpu_attn.tools.bench.model_config import read_model
from hpu_attn.tools.bench.question import Question

_FOR_THE_SWEEP = (
    "tensor_parallel_size",
    "batch_sizes",
    "contexts",
    "dtype",
    "kv_cache_dtype",
    "block_size",
)
_USUAL_MODEL = "llama3-8b"
_MOST_BLOCK_SIZE = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("your model", "With any of these, the sweep is yours.")
    group.add_argument(
        "--model",
        help=f"a folder, a name on Hugging Face, or one of {', '.join(MODELS)}. The sweep reads "
        f"only its config (default: {_USUAL_MODEL}); serving and perplexity run it "
        f"(default: {DEFAULT_MODEL})",
    )
    group.add_argument("--tensor-parallel-size", "-tp", "--tp", type=positive, metavar="N")
    for flag, example in (("--batch-sizes", "1,32,128"), ("--contexts", "1024,8192")):
        group.add_argument(
            flag, type=sizes, nargs="+", action="extend", metavar="N", help=f"such as {example}"
        )
    group.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), help="default: bfloat16"
    )
    group.add_argument(
        "--kv-cache-dtype", choices=("auto", "fp8", "fp8_e4m3", "fp8_inc"), help="default: auto"
    )
    group.add_argument("--block-size", type=positive, metavar="N", help="default: the profile's")


def sweep_flags(args: argparse.Namespace) -> list[str]:
    """Those that were given, and that only the sweep heeds."""
    return [flag_of(name) for name in _FOR_THE_SWEEP if getattr(args, name)]


def is_asked(args: argparse.Namespace) -> bool:
    return args.model is not None or bool(sweep_flags(args))


def question_of(args: argparse.Namespace, profile: Profile) -> Question | None:
    if not is_asked(args):
        return None
    dtype = args.dtype or "bfloat16"
    block_size = args.block_size or profile.block_size
    if block_size > _MOST_BLOCK_SIZE:
        raise InputError(f"The block size {block_size} is above the limit of {_MOST_BLOCK_SIZE}.")
    if args.kv_cache_dtype not in (None, "auto"):
        if profile.fp8_max is None:
            raise InputError(f"--kv-cache-dtype is FP8, which the {profile.name} profile lacks.")
        if dtype != "bfloat16":
            raise InputError(f"An FP8 cache is run with bfloat16 queries, not --dtype {dtype}.")
        dtype = "fp8"
    name = _USUAL_MODEL if args.model is None else args.model
    batches = tuple(set(chain.from_iterable(args.batch_sizes or ())))
    contexts = tuple(set(chain.from_iterable(args.contexts or ())))
    model = read_model(name, args.tensor_parallel_size or 1)
    return Question(model, dtype, block_size, batches, contexts)
