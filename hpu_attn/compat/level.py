"""The level of precision at which `flat_pa` runs, which no argument of that call tells."""

import inspect
import logging
import os
import sys
from functools import lru_cache, wraps
from importlib import import_module
from typing import Any

import torch

from hpu_attn.attention.kernels.precision import precision_in_use
from hpu_attn.compat.finite_values import clean_latents, clean_values
from hpu_attn.config.settings import Precision, Settings
from hpu_attn.device.cpu import CpuDevice
from hpu_attn.device.registry import device_for

# Under vLLM's logger, since nothing else prints information in the host's process.
logger = logging.getLogger("vllm.hpu_attn")

_FLAGS = ("VLLM_FP32_SOFTMAX", "HPU_ATTN_EXACT_LOGITS")
# Where each home's attention class is. That of the extension is in a fork of vLLM.
_BACKENDS = {
    "vllm_gaudi.extension": "vllm_gaudi.attention.backends.hpu_attn",
    "vllm_hpu_extension": "vllm.attention.backends.hpu_attn",
}
HOMES_OF_HOSTS = tuple(_BACKENDS)
# The home of each host that has our `flat_pa`, and whether the V in its cache is kept finite.
_HOSTS: dict[str, bool] = {}
# The level that gives float32 logits on the card, by whether torch.compile traces the call.
_FOR_FLOAT32: dict[bool, Precision] = {}


@torch.compiler.assume_constant_result
def level_on(device_type: str, matmul_qk_op: Any, compiling: bool = False) -> tuple[int, bool]:
    """The `Precision` for tensors on this kind of device, and whether that is a real CPU."""
    # No other device is opened: it belongs to the host.
    if device_type == "cpu" and isinstance(device_for("cpu"), CpuDevice):
        return int(Precision.EXACT), True
    level = _asked_for()
    if level == Precision.FLOAT32 and not _takes_out(matmul_qk_op):
        level = Precision.EXACT  # With older hosts' modules only wide factors give a wide product.
    elif level == Precision.FLOAT32 and device_type != "meta":  # That one only counts the work.
        level = _FOR_FLOAT32.get(compiling, Precision.EXACT)
    return int(level), False


def adopt(home: str) -> bool:
    """Follow this host's options, and keep its V finite. Says whether its cache module is known.

    The rest waits until the host builds a layer's cache module. By then it has imported its
    attention class in its own order, has its card and its options, and has compiled nothing.
    """
    _HOSTS[home] = False
    try:
        cache = import_module(f"{home}.utils").VLLMKVCache
        clean_latents(cache)
    except (ModuleNotFoundError, AttributeError):
        return False
    build = cache.__init__

    @wraps(build)
    def build_and_prepare(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        if not _HOSTS[home]:
            _HOSTS[home] = _wrap_attention(home)
        _try_float32_logits()

    cache.__init__ = build_and_prepare
    return True


def _wrap_attention(home: str) -> bool:
    attention = getattr(sys.modules.get(_BACKENDS[home]), "HPUAttentionImpl", None)
    if attention is not None and clean_values(attention):
        return True
    warn_once(
        f"hpu_attn does not know {_BACKENDS[home]}.HPUAttentionImpl, so decode runs at the "
        "costlier exact level."
    )
    return False


@lru_cache
def warn_once(message: str) -> None:
    logger.warning(message)


def _try_float32_logits() -> None:
    """If they are asked for, find the level that gives them. Until then it is the exact one."""
    if _FOR_FLOAT32 or _asked_for() != Precision.FLOAT32:
        return
    _FOR_FLOAT32.update({False: Precision.EXACT, True: Precision.EXACT})
    try:
        device = device_for("hpu")
        # Only torch.compile's graphs come from a trace. Those of lazy mode record a plain call.
        traces = device.graphs.compile_regions is not None
        _FOR_FLOAT32[False] = precision_in_use(device, Precision.FLOAT32, graphs=not traces)
        _FOR_FLOAT32[True] = precision_in_use(device, Precision.FLOAT32, graphs=True)
    except Exception as error:  # The exact level is right too, so this must not stop the host.
        logger.warning("hpu_attn could not try the float32 softmax (%r).", error)
    logger.info(
        "For float32 logits hpu_attn takes the %s level under torch.compile, and else the %s one.",
        _FOR_FLOAT32[True].name.lower(),
        _FOR_FLOAT32[False].name.lower(),
    )


def _asked_for() -> Precision:
    settings = Settings.from_env({name: os.environ.get(name, "") for name in _FLAGS})
    return max([settings.precision(), *map(_level_of_host, _HOSTS)])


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
