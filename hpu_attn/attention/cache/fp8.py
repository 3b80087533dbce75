"""Rounding to FP8 (e4m3), within what the device can represent."""

import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile


def fp8_max(profile: Profile) -> float:
    """Return the largest FP8 number of this device, or refuse one that has no FP8."""
    if profile.fp8_max is None:
        raise InputError(f"The {profile.name} profile has no FP8 ({FP8}). Use bfloat16 instead.")
    return min(profile.fp8_max, torch.finfo(FP8).max)


def is_one(scale: float | Tensor) -> bool:
    """A tensor never counts as 1, since a graph cannot look at it."""
    return not isinstance(scale, Tensor) and scale == 1


def count_saturated(
    values: Tensor, scale: float | Tensor, maximum: float, counted: Tensor
) -> Tensor:
    """Count the heads of [tokens, heads, size] that `quantise` clamps, in `counted` tokens."""
    too_large = values.abs().amax(-1).float() > scale * maximum
    return (too_large & counted[:, None]).int().sum(dtype=torch.int32)


def quantise(values: Tensor, scale: float | Tensor, maximum: float) -> Tensor:
    """Clamp first: a cast turns what is too large into NaN or Inf, depending on the device."""
    return (values.float() / scale).clamp(-maximum, maximum).to(FP8)
