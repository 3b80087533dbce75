"""Holds the double's signatures against a checkout of HabanaAI/gaudi-pytorch-bridge.

Usage: python tests/doubles/check_signatures.py CHECKOUT
"""

import ast
import sys
from pathlib import Path

DOUBLE = Path(__file__).parent / "habana_frameworks" / "torch"
# Each file of the double, and the bridge's file that defines its names.
HOMES = {
    "_backend.py": "dynamo/compile_backend/backends.py",
    "core.py": "core/step_closure.py",
    "hpex/kernels.py": "hpex/kernels/FusedSDPA.py",
    "hpu/__init__.py": "hpu/__init__.py",
    "hpu/graphs.py": "hpu/graphs.py",
    "hpu/memory.py": "hpu/memory.py",
    "hpu/metrics.py": "hpu/metrics/metrics.py",
    "utils/experimental.py": "utils/experimental/__init__.py",
    "utils/internal.py": "utils/internal.py",
}


def signatures(body, prefix=""):
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from signatures(node.body, f"{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            names = [argument.arg for argument in node.args.args]
            yield prefix + node.name, (names, [ast.unparse(x) for x in node.args.defaults])


def main(checkout):
    bridge, wrong = Path(checkout, "python_packages/habana_frameworks/torch"), 0
    for ours, theirs in HOMES.items():
        real = dict(signatures(ast.parse((bridge / theirs).read_text()).body))
        for name, signature in signatures(ast.parse((DOUBLE / ours).read_text()).body):
            if name in real or not name.startswith("_"):
                same = real.get(name) == signature
                wrong += not same
                print("same   " if same else "DIFFERS", ours, name)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
