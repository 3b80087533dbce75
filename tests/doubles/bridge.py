"""Puts the real `hpu_backend` from a checkout of gaudi-pytorch-bridge in place of the double's.

The bridge's Python is imported where it lies. What it has in C++ is replaced: the operator check
by the names in scripts/hpu_op.yaml, the partitioner by torch's own, and each recipe by its graph,
which the CPU runs.
"""

import os
import re
import sys
import warnings
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock, patch

import torch
import yaml
from torch._dynamo.backends import registry
from torch.utils._pytree import tree_leaves

_RUNTIME = "habana_frameworks.torch"
_BACKEND = f"{_RUNTIME}.dynamo.compile_backend"
# These log, draw, freeze weights, evaluate dynamic shapes or call the graph compiler.
_UNUSED = (
    f"{_RUNTIME}.utils.debug",
    f"{_RUNTIME}.utils.debug.dynamo_utils",
    f"{_RUNTIME}.dynamo.debug_utils.visualization.graph_dumping",
    f"{_BACKEND}._partition_bind_C",
    f"{_BACKEND}.freezing_passes",
    f"{_BACKEND}.recipe_compiler",
)


def install(checkout, inspect):
    """`inspect` is called with each graph once the bridge has partitioned it."""
    checkout = Path(checkout)
    sys.dont_write_bytecode = True
    os.environ.update(
        PT_HPU_USE_CPP_PARTITIONER="0",
        PT_HPU_DISABLE_pass_compile_clusters="1",
        PT_HPU_DISABLE_pass_summarize_graph="1",
    )
    _replace_native_parts(checkout)
    _declare_operators(checkout)
    # The package's own __init__ would register a device with dynamo, which the double has not.
    folder = checkout / "python_packages/habana_frameworks/torch/dynamo"
    _module(f"{_RUNTIME}.dynamo", __path__=[str(folder)])
    registry._COMPILER_FNS.pop("hpu_backend")
    with warnings.catch_warnings(), _names_of_an_older_torch():
        warnings.simplefilter("ignore", SyntaxWarning)
        backends = import_module(f"{_BACKEND}.backends")
        _count_the_cpu_as_the_card()
        backends.import_compilers()
        backends.import_hpu_partition()
    compilers = import_module(f"{_BACKEND}.compilers")
    partition = compilers.partition_module

    def partition_and_inspect(module, *arguments):
        partition(module, *arguments)
        inspect(module)
        _adapt_to_the_cpu(module)

    compilers.partition_module = partition_and_inspect


def operator_schemas(checkout):
    """The bridge's torch.ops.hpu operators, by name."""
    homes = ("scripts/hpu_op.yaml", "habana_eager/eager_custom_op_register.cpp")
    text = "".join(Path(checkout, home).read_text() for home in homes)
    return {name: schema for schema, name in re.findall(r'"(hpu::([\w.]+)\(.*)"', text)}


@contextmanager
def _names_of_an_older_torch():
    """The bridge names overloads for named tensors, and a type, that torch has since dropped."""
    packet = torch._ops.OpOverloadPacket
    find = packet.__getattr__

    def find_unless_named(operator, overload):
        return None if overload.startswith(("dimname", "names_")) else find(operator, overload)

    with (
        patch.object(packet, "__getattr__", find_unless_named),
        patch.multiple(torch._prims_common, create=True, Tuple=tuple),
    ):
        yield


def _module(name, **attributes):
    """Adds to the double's module of this name, or to a new one."""
    with suppress(ImportError):
        import_module(name)
    module = sys.modules.setdefault(name, ModuleType(name))
    vars(module).update(attributes)
    parent, _, child = name.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], child, module)


def _replace_native_parts(checkout):
    sys.modules.update({name: MagicMock() for name in _UNUSED})
    sys.modules[f"{_RUNTIME}.utils.debug"].Logger = lambda name: _Silent()
    symbolic = sys.modules[f"{_BACKEND}.symbolic_execution"] = MagicMock()
    symbolic.SymExprNodeManager.node_name = "symexpr_py"
    # Our graphs draw no random numbers and have no backward pass.
    sys.modules[f"{_BACKEND}.random_utils"] = MagicMock(is_backward_checkpoint_op=lambda _: False)
    _module(f"{_RUNTIME}.utils.internal", Timer=lambda: nullcontext(_Silent()))

    flags = yaml.safe_load((checkout / "scripts/env_flags.yaml").read_text())
    defaults = {name: flag.get("default") for name, flag in flags.items()}
    getters = {f"get_{name.lower()}": partial(defaults.get, name) for name in defaults}
    _module(f"{_RUNTIME}.internal")
    _module(f"{_RUNTIME}.internal.bridge_config", **getters)

    listed = yaml.safe_load((checkout / "scripts/hpu_op.yaml").read_text())
    supported = {name.partition(".")[0] for name in listed}
    sys.modules[f"{_BACKEND}._shared_layer_C"] = MagicMock(
        check_cpu_fallback_op=lambda operator, /, *_, **__: operator not in supported
    )
    torch.hpu.get_amp_supported_dtype = lambda: [torch.bfloat16]  # The passes turn autocast off.


class _Silent:
    def __getattr__(self, name):
        return lambda *_, **__: None


def _declare_operators(checkout):
    """The passes name operators that the double lacks. Only their schemas are needed."""
    import_module(f"{_RUNTIME}.hpex.kernels")
    for name, schema in operator_schemas(checkout).items():
        if "." not in name and not hasattr(torch.ops.hpu, name):
            torch.library.define(f"hpu::{name}", schema[schema.index("(") :])
    # A decomposition renames this one, and the bridge gives both names the same kernel.
    torch.library.impl(
        "hpu::sdpa_recomp_fwd_non_dropout",
        ("CPU", "Meta"),
        lambda *arguments: torch.ops.hpu.sdpa_recomp_fwd(*arguments),
    )


def _count_the_cpu_as_the_card():
    """Placement goes by the device that this function of the bridge notes for each node."""
    package = import_module(f"{_BACKEND}._helpers")
    describe = package.fill_propagated_tensor_metadata_to_node

    def describe_as_on_card(result, node):
        if node.meta.get("output_device"):
            node.meta["output_device"] = torch.device("cpu")  # It checks a second visit by this.
        describe(result, node)
        if node.meta.get("output_device") and any(map(torch.is_tensor, tree_leaves(result))):
            node.meta["output_device"] = torch.device("hpu")

    package.fill_propagated_tensor_metadata_to_node = describe_as_on_card


def _adapt_to_the_cpu(module):
    """The passes drop the views around a bmm, since a Gaudi's takes several batch axes."""
    for part in module.modules():
        for node in part.graph.nodes:
            if node.target is torch.ops.aten.bmm.default:
                node.target = torch.ops.aten.matmul.default
        part.recompile()
