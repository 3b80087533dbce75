"""The level of precision at which `flat_pa` runs, which no argument of that call tells."""

import inspect
import os
import sys
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from hpu_attn.device.cpu import CpuDevice
from hpu_attn.device.registry import device_for
from hpu_attn.settings import Precision, Settings

_FLAGS = ("VLLM_FP32_SOFTMAX", "HPU_ATTN_EXACT_LOGITS")
# The home of each host that has our `flat_pa`, and whether the V in its cache is kept finite.
_HOSTS: dict[str, bool] = {}


@torch.compiler.assume_constant_result
def level_on(device_type: str, matmul_qk_op: Any) -> tuple[int, bool]:
    """The `Precision` for tensors on this kind of device, and whether that is a real CPU."""
    # No other device is opened: it belongs to the host.
    if device_type == "cpu" and isinstance(device_for("cpu"), CpuDevice):
        return int(Precision.EXACT), True
    own = Settings.from_env({name: os.environ.get(name, "") for name in _FLAGS}).precision()
    level = max([own, *map(_level_of_host, _HOSTS)])
    if level == Precision.FLOAT32 and not _takes_out(matmul_qk_op):
        level = Precision.EXACT  # With older hosts' modules only wide factors give a wide product.
    return int(level), False


def adopt(home: str) -> bool:
    """Follow this host's options, and keep its V finite. Says whether the second was possible.

    A hidden slot has weight 0, and 0 * NaN is NaN. Cleaning each token once, as it is written,
    spares every decode a copy of V.
    """
    try:
        cache: Any = import_module(f"{home}.utils").VLLMKVCache
        write = cache.forward
    except (ModuleNotFoundError, AttributeError):
        _HOSTS[home] = False
        return False

    @wraps(write)
    def forward(self: Any, input: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        # Older hosts and FP8 caches do not say which is V's, so there K is cleaned too.
        # A latent, which is K and V in one, comes without a dimension for heads.
        is_value = getattr(self, "is_v_cache", True)
        if input is not None and (is_value or input.itemsize == 1 or input.dim() == 2):
            input = _finite(input)
        return write(self, input, *args, **kwargs)

    cache.forward, _HOSTS[home] = forward, True
    return True


def _finite(values: Tensor) -> Tensor:
    if values.dtype in (torch.float32, torch.bfloat16):
        return values.nan_to_num()
    # A card has no nan_to_num for the narrower types.
    return values.float().nan_to_num(0, 0, 0).to(values.dtype)


def _takes_out(matmul: Any) -> bool:
    if matmul is torch.matmul:
        return True
    parameters = inspect.signature(getattr(matmul, "forward", matmul)).parameters.values()
    return any(x.name == "out" or x.kind is x.VAR_KEYWORD for x in parameters)


def _level_of_host(home: str) -> Precision:
    if not _HOSTS[home]:
        return Precision.EXACT  # Only this level cleans V itself.
    # The host knows the model, and so whether it needs the float32 softmax.
    get_config = getattr(sys.modules.get(f"{home}.runtime"), "get_config", None)
    return Precision.FLOAT32 if get_config and get_config().fp32_softmax else Precision.DEFAULT
