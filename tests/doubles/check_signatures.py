"""Holds the double's signatures against a checkout of HabanaAI/gaudi-pytorch-bridge.

Usage: python tests/doubles/check_signatures.py CHECKOUT
"""

import ast
import sys
from importlib import import_module
from pathlib import Path

import torch
from bridge import operator_schemas

DOUBLE = Path(__file__).parent / "habana_frameworks" / "torch"
# Each file of the double, and the bridge's files that define its names.
HOMES = {
    "_backend.py": "dynamo/compile_backend/backends.py",
    "core.py": "core/step_closure.py",
    "hpex/kernels.py": "hpex/kernels/FusedSDPA.py",
    "hpu/__init__.py": "hpu/__init__.py hpu/events.py",
    "hpu/graphs.py": "hpu/graphs.py",
    "hpu/memory.py": "hpu/memory.py",
    "hpu/metrics.py": "hpu/metrics/metrics.py",
    "utils/experimental.py": "utils/experimental/__init__.py",
    "utils/internal.py": "utils/internal.py",
}
# The bridge of that release lacks them. Their arguments are those by which vllm-gaudi calls them.
AFTER_1_19 = [
    f"hpu::mixture_of_experts.{overload}"
    for overload in (
        "bias_fused_weights",
        "bias_fp8_fused_weights",
        "bias_mxfp4_fused_weights",
        "fp8_fused_weights",
        "fp8_fused_weights_dynamic",
    )
] + ["hpu::block_softmax_adjustment"]


def signatures(body, prefix=""):
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from signatures(node.body, f"{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            names = [argument.arg for argument in node.args.args]
            yield prefix + node.name, (names, [ast.unparse(x) for x in node.args.defaults])


def compare_functions(checkout):
    bridge = Path(checkout, "python_packages/habana_frameworks/torch")
    for ours, theirs in HOMES.items():
        source = "\n".join((bridge / file).read_text() for file in theirs.split())
        real = dict(signatures(ast.parse(source).body))
        for name, signature in signatures(ast.parse((DOUBLE / ours).read_text()).body):
            if name in real or not any(part.startswith("_") for part in name.split(".")):
                yield f"{ours} {name}", real.get(name) == signature


def compare_operators(checkout):
    real = operator_schemas(checkout)
    import_module("habana_frameworks.torch.hpex.kernels")
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("hpu::"):
            name = f"{schema.name}.{schema.overload_name}".rstrip(".")
            theirs = real.get(name.removeprefix("hpu::"))
            if not theirs and name in AFTER_1_19:
                continue
            yield name, bool(theirs) and str(torch._C.parse_schema(theirs)) == str(schema)


def main(checkout):
    results = [*compare_functions(checkout), *compare_operators(checkout)]
    for name, same in results:
        print("same   " if same else "DIFFERS", name)
    return not all(same for _, same in results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
