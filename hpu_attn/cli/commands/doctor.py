"""Describe this installation and check attention on its device, or go through a recipe's flags."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from difflib import get_close_matches

from hpu_attn.cli import arguments
from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe.files import read_recipe
from hpu_attn.tools.doctor.report import examine, examine_recipe, recipe_of_environment
from hpu_attn.tools.doctor.text import as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--json] [--device DEVICE] [--recipe FILE] [flags of vllm serve]"
    parser.epilog = "With --recipe or flags of vllm serve, it takes no card and checks only those."
    parser.add_argument("--json", action="store_true", help="print a report to attach to a bug")
    arguments.add_device(parser)
    parser.add_argument(
        "--recipe",
        action="append",
        metavar="FILE",
        help="a launch script, env file, Dockerfile, systemd unit, or YAML for Compose, Kubernetes "
        "or vLLM, to read in place of the environment. It is never run. May be given several times",
    )
    parser.set_defaults(vllm_flags=[])


def run(args: argparse.Namespace) -> int:
    typed = [word for word in args.vllm_flags if word != "--"]
    if typed and not any(word.startswith("-") for word in typed):
        raise InputError("doctor takes flags of vllm serve, and a file only after --recipe.")
    for name in (word.partition("=")[0] for word in typed if word.startswith("--")):
        if get_close_matches(name, ("--json", "--recipe", "--device"), cutoff=0.82):
            args.refuse([name])
    with redirect_stdout(sys.stderr):
        if args.recipe or typed:
            recipe = read_recipe(args.recipe) if args.recipe else recipe_of_environment()
            report = examine_recipe(recipe, typed)
        else:
            report = examine(lambda: arguments.chosen_device(args), by_argument=bool(args.device))
    if args.json:
        print(json.dumps({"ok": report.ok, **asdict(report)}, indent=2))
    else:
        print(as_text(report))
    return 0 if report.ok else 1
