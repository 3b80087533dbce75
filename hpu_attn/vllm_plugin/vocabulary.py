"""The names of the installed vLLM's variables and flags. This process does not import vLLM."""

import os
import re
import subprocess
import sys
from argparse import ArgumentParser
from importlib.util import find_spec
from pathlib import Path

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.versions import check_version


def variables() -> frozenset[str] | None:
    """None where vLLM is not installed."""
    if not ((spec := find_spec("vllm")) and spec.origin):
        return None
    source = Path(spec.origin).with_name("envs.py").read_text(encoding="utf-8")
    return frozenset(re.findall(r'"(VLLM_\w+)":', source))


def serve_flags() -> frozenset[str]:
    return frozenset(ask_vllm(__name__).split())


def ask_vllm(module: str, question: str = "") -> str:
    """Run a module that imports vLLM, with `question` as its input, and return its last line.

    vLLM needs a platform, so the process has ours on the CPU, and none of the user's flags.
    """
    check_version()
    environment = {
        name: text
        for name, text in os.environ.items()
        if not name.startswith(("VLLM_", "HPU_ATTN_"))
    }
    environment.update(
        HPU_ATTN_DEVICE="cpu",
        VLLM_PLUGINS="hpu_attn",
        HF_HUB_OFFLINE="1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
    )
    asked = subprocess.run(
        [sys.executable, "-m", module],
        input=question,
        env=environment,
        capture_output=True,
        text=True,
    )
    if asked.returncode:
        raise InputError(f"vLLM cannot be loaded: {''.join(asked.stderr.splitlines()[-1:])}")
    return asked.stdout.splitlines()[-1]


def serve_parser() -> ArgumentParser:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


def flags_of(parser: ArgumentParser) -> frozenset[str]:
    return frozenset(parser._option_string_actions)


if __name__ == "__main__":
    print(*flags_of(serve_parser()))
