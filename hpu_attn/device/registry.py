"""Finds the `Device` for a torch device."""

from functools import cache
from os import PathLike

import torch

from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile, load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.device.base import Device
from hpu_attn.device.cpu import CpuDevice
from hpu_attn.device.cuda import CudaDevice
from hpu_attn.device.meta import MetaDevice


def device_for(device: str | torch.device) -> Device:
    """The one `Device` of this name. Its `torch_device` equals that of the tensors made on it."""
    kind, colon, index = str(device).strip().lower().partition(":")
    if kind not in ("cpu", "hpu", "cuda", "meta") or (colon and not index.isdigit()):
        raise InputError(f"device={device!r} is not supported. Use cpu, hpu, cuda or meta.")
    return _open(kind, int(index or 0))


def profile_for(
    device: Device, settings: Settings, chosen: Profile | str | PathLike[str] | None = None
) -> Profile:
    """The caller's choice, or else HPU_ATTN_PROFILE, or else the device's own."""
    if chosen is None:
        chosen = settings.profile or device.runtime.profile_name()
    return chosen if isinstance(chosen, Profile) else load_profile(chosen)


@cache
def _open(kind: str, index: int) -> Device:
    if kind == "cpu":
        return CpuDevice(torch.device("cpu"))
    if kind == "meta":
        return MetaDevice(torch.device("meta"))
    if kind == "cuda":
        if index >= torch.cuda.device_count():
            raise InputError(f"device='cuda:{index}' was asked for, but torch sees no such GPU.")
        return CudaDevice(torch.device("cuda", index))
    if index:
        raise InputError(
            f"device='hpu:{index}' does not exist: a process holds one card, which is hpu:0. "
            "Choose the card with HABANA_VISIBLE_MODULES."
        )
    from hpu_attn.device.hpu import HpuDevice  # It imports dynamo, which takes a second.

    return HpuDevice(torch.device("hpu", 0))
