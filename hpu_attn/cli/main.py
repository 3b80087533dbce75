"""Parses the command line, and runs the command."""

import argparse
import io
import re
import sys
from difflib import get_close_matches
from importlib import import_module
from pkgutil import iter_modules
from typing import NoReturn

from hpu_attn.cli import commands, mistakes
from hpu_attn.tools.doctor.facts import version_of


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")

    def refuse(self, unknown: list[str]) -> NoReturn:
        flags = re.findall(r"--[\w-]+", self.format_usage())
        close = get_close_matches(unknown[0].partition("=")[0], flags, n=1, cutoff=0.7)
        advice = f". Did you mean {close[0]}?" if close else ""
        self.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII terminal must not lose the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    args, unknown = _parser().parse_known_args(_hyphenated(sys.argv[1:] if argv is None else argv))
    if unknown and "vllm_flags" not in args:
        args.refuse(unknown)
    args.vllm_flags = unknown
    try:
        return args.run(args) or 0
    except Exception as error:
        if not mistakes.is_users(error):
            if causes := mistakes.wrapped_in(error):
                raise error from causes[0]
            raise
        print(f"hpu-attn: error: {mistakes.one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> _Parser:
    parser = _Parser(prog="hpu-attn", description="Paged attention for Intel Gaudi and the CPU.")
    release = version_of("hpu-attn") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"%(prog)s {release}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{name}")
        command = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, refuse=command.refuse)
    return parser


def _hyphenated(argv: list[str]) -> list[str]:
    """As in vLLM, a flag's name may have underscores. What follows a bare -- is no flag."""
    end = argv.index("--") if "--" in argv else len(argv)
    name = re.compile(r"^--[\w-]+(?==|$)")
    flags = (name.sub(lambda found: found[0].replace("_", "-"), word) for word in argv[:end])
    return [*flags, *argv[end:]]
