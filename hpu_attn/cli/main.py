"""Parses the command line, and turns a user's mistake into one line."""

import argparse
import io
import sys
from importlib import import_module
from pkgutil import iter_modules
from typing import NoReturn

from hpu_attn.cli import commands
from hpu_attn.errors import CompilationError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(argv: list[str] | None = None) -> int:
    parser = _Parser(prog="hpu-attn", description="Paged attention for Intel Gaudi and the CPU.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{name}")
        command = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII terminal must not lose the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    args, unknown = parser.parse_known_args(argv)
    if unknown and "vllm_flags" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.vllm_flags = unknown
    try:
        return args.run(args) or 0
    except (ValueError, OSError, CompilationError) as error:
        print(f"hpu-attn: error: {_one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _one_line(error: Exception) -> str:
    # vLLM's configuration wraps errors in pydantic's, which also prints the whole input.
    causes = [detail["msg"] for detail in error.errors()] if hasattr(error, "errors") else [error]
    return " ".join(" ".join(map(str, causes)).removeprefix("Value error, ").split())
