"""Estimate a deployment from the model's config alone. The model and flags are those of `serve`."""

import argparse
import json
import sys
from contextlib import suppress
from pathlib import Path

from hpu_attn.cli import arguments, card
from hpu_attn.cli.dry_runs import on_stand_ins
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.tools.sizing import plot
from hpu_attn.tools.sizing.text import as_text

_MOST_GIB = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options] [vLLM's flags]"
    parser.epilog = "The status is 1 if the model does not fit, and 2 if it would be refused."
    card.add_arguments(parser)
    parser.add_argument(
        "--memory-gib", type=_gib, metavar="GIB", help="free on each card; default: by the profile"
    )
    parser.add_argument(
        "--contexts",
        type=arguments.sizes,
        default=(),
        metavar="N,N",
        help="of the typical steps; default: 1024, 8192 and --max-model-len",
    )
    parser.add_argument(
        "--batch-sizes",
        type=arguments.sizes,
        default=(),
        metavar="N,N",
        help="of the typical steps, beside the largest that fits; default: 1,16,64",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw a PNG, SVG or PDF")
    arguments.add_graphs(parser)
    parser.add_argument("--kv-pool", metavar="URL", help="as for serve; it is not used here")
    parser.set_defaults(vllm_flags=[])


def run(args: argparse.Namespace) -> int:
    settings = Settings.from_env()
    chosen = card.profile_of(args, settings)
    profile = load_profile(chosen)
    if args.plot:
        plot.check_file(args.plot)
    if not args.vllm_flags:
        raise InputError("plan needs a model: a folder, or a name on Hugging Face's hub.")

    from hpu_attn.cost.card import memory_of

    with on_stand_ins(chosen):
        arguments.apply_graphs(args)
        from hpu_attn.tools.sizing.estimate import estimate

        memory = int(args.memory_gib * 2**30) if args.memory_gib else memory_of(profile)
        found = estimate(args.vllm_flags, profile, memory, args.contexts, args.batch_sizes)
    for notice in (*card.notices(args, settings), *settings.notices()):
        print(notice, file=sys.stderr)
    print(json.dumps(found.as_json(), indent=2) if args.json else as_text(found))
    if args.plot:
        plot.draw(found, args.plot)
    return 0 if found.fits else 1


def _gib(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= _MOST_GIB:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} must be a number above 0 and up to {_MOST_GIB}")
