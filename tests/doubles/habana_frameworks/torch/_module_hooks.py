"""In lazy mode the real runtime hooks every submodule, and walks through what its forward gives."""

from collections.abc import Iterable
from itertools import islice

import torch

from habana_frameworks import machine

_ENDLESS = 10_000


def _walk(module, inputs, output):
    """Without `__iter__`, Python counts up through `__getitem__` until that raises."""
    if isinstance(output, Iterable) or not hasattr(output, "__getitem__"):
        return
    try:
        items = list(islice(output, _ENDLESS))
    except Exception:  # The real hook swallows every error too.
        return
    if len(items) == _ENDLESS:
        raise RuntimeError(f"The runtime would walk through this {type(output).__name__} for ever.")


def _hook(parent, name, module):
    if module is not None and _walk not in module._forward_hooks.values():
        module.register_forward_hook(_walk)


if machine.lazy:
    torch.nn.modules.module.register_module_module_registration_hook(_hook)
