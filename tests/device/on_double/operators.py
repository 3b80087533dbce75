"""Holds a call against the operators that a Gaudi has."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hpu_attn.cost.operators import DTYPES, MAX_RANK, name_of

# These take indices or a mask beside their data, at that place among their arguments.
_STEERED = {"scatter_add": 2, "scatter_reduce": 2}
_COMPARING = ("ge", "gt", "le", "lt", "ne")  # These give booleans.


def objection(operator, args, tensors):
    """Why a Gaudi would leave this call to the host, or None. `tensors` ends with the result."""
    name = name_of(operator)
    if name not in DTYPES:
        return f"{operator} is not on the list"
    if str(operator) == "aten.sort.stable":
        return f"{operator} runs on the host"
    if (rank := max(x.dim() for x in tensors)) > MAX_RANK:
        return f"{operator} at rank {rank}"
    if name in _STEERED:
        tensors = [x for x in tensors if x is not args[_STEERED[name]]]
    elif name in (*_COMPARING, "sdpa_recomp_fwd"):  # Its last result is a seed.
        tensors = tensors[:-1]
    if wrong := {x.dtype for x in tensors} - DTYPES[name]:
        return f"{operator} in {', '.join(sorted(map(str, wrong)))}"
    return None


class Objections(TorchDispatchMode):
    """In inference mode composite operators arrive whole, and a card runs their parts."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if name_of(func) not in DTYPES:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
        self.found.add(objection(func, args, tensors))
        return result
