"""Checks that `hpu-attn doctor` knows every flag that a peer reads or documents.

Usage: python scripts/check_peer_flags.py CHECKOUT
CHECKOUT is one of vllm-project/vllm-gaudi or HabanaAI/vllm-hpu-extension. Nothing in it is run.
The status is 1 if a flag is unknown.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from hpu_attn.tools.doctor.recipe.serve_flags import RULES
from hpu_attn.tools.doctor.recipe.variables import is_known
from hpu_attn.vllm_plugin import vocabulary

# What the search also finds, and sets no server up.
NO_FLAGS = re.compile(
    r"VLLM_(\w+_)?(COMMIT|COMMIT_HASH|REPO|VERSION)|PT_VERSION|VLLM_BENCHMARK_\w+"  # for images
    r"|HPU_(ATTN_V1|MLA)"  # names of backends
    r"|RANK|OMP_NUM_THREADS"  # torch's
    r"|\w+_"  # the first part of a name
)
IN_PROSE = re.compile(r"\b(?:VLLM|PT|HPU|HABANA|HCCL|QUANT|RUNTIME|ENABLE)_[A-Z0-9_]+")
SERVE_COMMAND = re.compile(r"(?:vllm serve|\.api_server) (?:\\\n|.)*")


def variables_in_source(source: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(
                ast.Name("Value" | "ValueFromList"), [ast.Constant(str(name)), *_], named
            ):
                # A feature's flag follows from its name, unless it is given.
                given = [x.value.value for x in named if x.arg == "env_var"]
                yield given[0] if given else f"VLLM_{name.upper()}"
            case ast.Call(where, [ast.Constant(str(name)), *_]) | ast.Subscript(
                where, ast.Constant(str(name))
            ) if re.search(r"\b(Env|getenv|environ(\.\w+)?)$", ast.unparse(where)):
                yield name
            case ast.Constant(str(name)) | ast.Attribute(attr=name) if IN_PROSE.fullmatch(name):
                yield name


def flags_of(checkout: Path) -> dict[str, Path]:
    """Each variable and each flag of `vllm serve`, with one file that names it."""
    found = {}
    for file in checkout.glob("vllm_*/**/*.py"):
        if not file.name.startswith("test_"):
            found |= dict.fromkeys(variables_in_source(file.read_text()), file)
    for pattern in ("README.md", "docs/**/*.md", ".cd/templates/*server.sh"):
        for file in checkout.glob(pattern):
            text = file.read_text()
            flags = re.findall(r" (--[\w-]+)", " ".join(SERVE_COMMAND.findall(text)))
            names = [*IN_PROSE.findall(text), *(flag.replace("_", "-") for flag in flags)]
            found |= dict.fromkeys(names, file)
    for file in checkout.glob(".cd/server/*.env"):
        found |= dict.fromkeys(file.read_text().split(), file)
    return {name: file for name, file in found.items() if not NO_FLAGS.fullmatch(name)}


def main(checkout: Path) -> int:
    if not (found := flags_of(checkout)):
        sys.exit(f"{checkout} is no checkout of either peer: it has no flag.")
    known = {*(vocabulary.variables() or ()), *RULES}
    if any(name.startswith("--") for name in found):
        known |= vocabulary.serve_flags()
    unknown = sorted(name for name in found if name not in known and not is_known(name))
    for name in unknown:
        print(f"{name} is unknown; see {found[name].relative_to(checkout)}")
    print(f"doctor knows {len(found) - len(unknown)} of {len(found)} flags.")
    return int(bool(unknown))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
