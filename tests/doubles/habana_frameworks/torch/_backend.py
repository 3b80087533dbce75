"""hpu_backend: AOTAutograd's functional graph, as the real one gets it, run by the CPU."""

from operator import getitem

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.registry import register_backend
from torch._functorch.aot_autograd import make_boxed_func

from habana_frameworks import machine
from habana_frameworks.torch._miscompiled import refuse_miscompiled
from habana_frameworks.torch.internal.bridge_config import get_pt_compile_only_mode

aten = torch.ops.aten
_NEVER_COMPILED = (aten.index, aten.nonzero, aten.addcmul, aten.bincount, aten._unique2)


def _is_computed(node):
    """Whether the graph does any work on the way to this node. A view is no work."""
    if node.op != "call_function":
        return False
    is_view = node.target is getitem or getattr(node.target, "is_view", False)
    return not is_view or any(map(_is_computed, node.all_input_nodes))


def _unwritten(like):
    result = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
    return result.fill_(torch.nan if like.is_floating_point() else 0)


def _lose_later_writes(first):
    """Release 1.19 makes the first write in place, and drops the copy that would store the rest.

    Later releases store them, by way of a copy of the whole tensor.
    """
    stored = first.args[0]
    [_, storing] = stored.users
    if storing.args[1] is not first:
        storing.update_arg(1, first)
        machine.copied_inputs.append(tuple(stored.meta["val"].shape))


def _compile(module, example_inputs):
    if any(isinstance(x, torch.SymInt) for x in example_inputs):
        raise TypeError("A recipe needs static shapes.")
    for node in module.graph.nodes:
        refuse_miscompiled(node)
        operator = getattr(node.target, "overloadpacket", None)
        # The real one moves an all-reduce behind the recipe that feeds it, and crashes without one.
        if operator is torch.ops._c10d_functional.all_reduce and not _is_computed(node.args[0]):
            raise RuntimeError("A graph cannot begin with an all-reduce.")
        # The real compiler cannot write NaN as a literal.
        if operator in _NEVER_COMPILED or any(x != x for x in node.args):
            machine.eager_nodes.append(str(node.target))
        # It writes rows in place only into an input that nothing else reads first.
        if operator is aten.index_copy and node.args[0].op == "placeholder":
            users = [user.target for user in node.args[0].users]
            if users != [aten.index_copy.default, aten.copy_.default]:
                machine.copied_inputs.append(tuple(node.args[0].meta["val"].shape))
            else:
                _lose_later_writes(node)
    module.recompile()
    machine.calls["compile"] += 1
    [results] = module.graph.find_nodes(op="output")[0].args

    def run(*inputs):
        if get_pt_compile_only_mode():  # Nothing is launched, so the results hold no numbers.
            return [x if x is None else _unwritten(x.meta["val"]) for x in results]
        machine.calls["compiled_run"] += 1
        return module(*inputs)

    return make_boxed_func(run)


@register_backend
def hpu_backend(graph_module, example_inputs, **kwargs):
    backend = aot_autograd(fw_compiler=_compile, keep_inference_input_mutations=True)
    return backend(graph_module, example_inputs)
