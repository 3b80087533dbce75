"""Registers Python functions as torch operators, which a graph records as one step each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("hpu_attn", "DEF")


def define_operator(
    name: str, function: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str] = ()
) -> Callable[..., Any]:
    """Register `function` as torch.ops.hpu_attn.<name>, with `fake` for the meta device.

    torch.library.custom_op does the same, but its wrappers cost more than a small decode does.
    Even torch's dispatcher is passed by where nothing watches. The first argument is a tensor.
    """
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
    _LIBRARY.impl(name, function, "CPU")
    _LIBRARY.impl(name, fake, "Meta")
    operator = getattr(torch.ops.hpu_attn, name).default

    def call(first: Tensor, *others: Any) -> Any:
        return (function if runs_unwatched(first) else operator)(first, *others)

    return call


def runs_unwatched(tensor: Tensor) -> bool:
    """Whether work on it simply runs on the CPU: nothing compiles, traces or counts operators."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor:
        return False
    return tensor.is_cpu and not torch._C._len_torch_dispatch_stack()
