"""Registers Python functions as torch operators, which a graph records as one step each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_LIBRARY = torch.library.Library("hpu_attn", "DEF")


def define_operator(
    name: str, function: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str] = ()
) -> Callable[..., Any]:
    """Register `function` as torch.ops.hpu_attn.<name>, with `fake` for the meta device.

    torch.library.custom_op does the same, but its wrappers cost more than a small decode does.
    """
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
    _LIBRARY.impl(name, function, "CPU")
    _LIBRARY.impl(name, fake, "Meta")
    return getattr(torch.ops.hpu_attn, name).default
