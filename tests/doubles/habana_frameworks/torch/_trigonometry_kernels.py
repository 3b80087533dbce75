"""A Gaudi 2's sin and cos: float32 whatever the dtype, and wrong for large angles.

The CPU's tensors stand for the card's, so these replace the CPU's kernels. The host is only where
some code has made the CPU its default device. vLLM's loader means the card when it does that.
"""

import sys
import warnings
from functools import partial

import torch
from torch.utils._device import DeviceContext

LARGEST_ANGLE = 150_000
_FUNCTIONS = {
    torch.sin: torch.sin,
    torch.cos: torch.cos,
    torch.Tensor.sin: torch.sin,
    torch.Tensor.cos: torch.cos,
}


def _on_host(function, angles):
    """The form with `out` keeps the CPU's own kernel."""
    return function(angles, out=torch.empty_like(angles, dtype=torch.result_type(angles, 1.0)))


def _on_card(function, angles):
    narrow = angles.float()
    results = _on_host(function, narrow).masked_fill(narrow.abs() > LARGEST_ANGLE, 0)
    return results.to(torch.result_type(angles, 1.0))


def _create_context(self, device, create=DeviceContext.__init__):
    create(self, device)
    caller = sys._getframe(1).f_globals["__name__"]
    self.is_host = self.device.type == "cpu" and not caller.startswith("vllm.")


def _call_in_context(
    self, func, types, args=(), kwargs=None, call=DeviceContext.__torch_function__
):
    if self.is_host and func in _FUNCTIONS and not kwargs:
        return _on_host(_FUNCTIONS[func], *args)
    return call(self, func, types, args, kwargs)


DeviceContext.__init__ = _create_context
DeviceContext.__torch_function__ = _call_in_context

_library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Torch warns of a kernel that replaces another.
    _library.impl("sin", partial(_on_card, torch.sin), "CPU")
    _library.impl("cos", partial(_on_card, torch.cos), "CPU")
