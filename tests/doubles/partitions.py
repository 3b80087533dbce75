"""Judges a graph that the bridge's passes have partitioned."""

from operator import getitem
from typing import NamedTuple

import torch

aten = torch.ops.aten


class Verdict(NamedTuple):
    operators: int
    recipes: int
    all_reduces: int
    faults: list[str]


def judge(module):
    """A graph should be one recipe, and one more for each collective, which no recipe can hold."""
    module.graph.lint()  # A pass that moves nodes can put one before its inputs.
    nodes = list(module.graph.nodes)
    recipes = [module.get_submodule(node.target) for node in nodes if node.op == "call_module"]
    inside = [node for recipe in recipes for node in _operators(recipe)]
    outside = [node.target for node in _operators(module)]
    collectives = [target for target in outside if target.namespace == "_c10d_functional"]
    all_reduces = sum("all_reduce" in target.name() for target in collectives)
    faults = [
        f"{target} falls back from the recipe"
        for target in dict.fromkeys(outside)
        if target not in collectives and not _is_view(target)
    ]
    most = 1 + all_reduces + sum("all_gather" in target.name() for target in collectives)
    if len(recipes) > most:
        faults.append(f"the graph is split into {len(recipes)} recipes, not {most}")
    faults += [
        f"a write copies a whole input of {list(node.args[0].meta['val'].shape)}"
        for node in inside
        if node.target is aten.index_copy.default and node.args[0].op == "placeholder"
    ]
    faults += [
        f"an input of {list(node.meta['val'].shape)} is written twice, but only once in place"
        for node in inside
        if node.target is aten.index_copy.default
        and node.args[0].target is aten.index_copy_.default
    ]
    return Verdict(len(inside), len(recipes), all_reduces, faults)


def _operators(module):
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    # The passes add `torch.as_strided` to give a result its strides back, which is no operator.
    return [node for node in calls if node.target not in (getitem, torch.as_strided)]


def _is_view(operator):
    """The bridge leaves the views of a recipe's results outside it, and they move no data."""
    return operator.is_view or operator is aten._unsafe_view.default
