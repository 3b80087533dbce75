"""Checks that need no card. Each takes a function that builds a program on a device."""

import ctypes
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hpu_attn.device import registry
from hpu_attn.device.hpu import HpuDevice
from tests.device.on_double.operators import objection

_META, _HPU = 14, 15  # in c10::DeviceType


@cache
def _allow_fake_hpu_tensors():
    """Torch enters a device's guard even for a fake tensor. Meta's does nothing, so it serves."""
    [c10] = Path(torch.__file__).parent.glob("lib/libc10.*")
    symbol = "_ZN3c104impl26device_guard_impl_registryE"
    guards = (ctypes.c_void_p * (_HPU + 1)).in_dll(ctypes.CDLL(str(c10)), symbol)
    guards[_HPU] = guards[_META]


@contextmanager
def _gaudi_layer_on(name):
    device = HpuDevice(torch.device(name))
    with patch.object(registry, "_open", lambda *_: device), torch.no_grad():
        yield device


def run_on_meta(build):
    """With no data, a read on the host or a shape that depends on data raises."""
    with _gaudi_layer_on("meta") as device:
        build(device)()


def run_on_fake_hpu(build):
    """As on meta, and a tensor that was left on the host raises too."""
    _allow_fake_hpu_tensors()
    with _gaudi_layer_on("hpu:0") as device, FakeTensorMode(allow_non_fake_inputs=True):
        program = build(device)
        with _Watch(_refuse_the_host):
            program()


def check_operators(build):
    """Every operator, with its dtypes and ranks, is one that the bridge runs on the card."""
    objections = set()
    with _gaudi_layer_on("meta") as device:
        program = build(device)
        with _Watch(lambda *call: objections.add(objection(*call))):
            program()
    assert objections == {None}, f"Not on a Gaudi: {sorted(filter(None, objections))}"


def _refuse_the_host(operator, args, tensors):
    """Fake tensors let a copy or an index from the host pass, which a graph would freeze."""
    strays = [x for x in tensors if x.device.type != "hpu" and x.dim()]
    assert not strays, f"{operator} has a tensor on {strays[0].device}."


class _Watch(TorchDispatchMode):
    def __init__(self, observe):
        super().__init__()
        self._observe = observe

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace != "prim":
            leaves = tree_leaves((args, kwargs, result))
            self._observe(func, args, [x for x in leaves if isinstance(x, torch.Tensor)])
        return result
