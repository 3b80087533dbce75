"""The fused operators that Habana's runtime has for the layers around attention."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from hpu_attn.device.meta import MetaDevice
from hpu_attn.device.registry import device_for

# The values of the runtime's RotaryPosEmbeddingMode.
_BLOCKWISE = 0
_PAIRWISE = 1


@torch.compiler.assume_constant_result
def has_fused_layers(device: torch.device) -> bool:
    """Whether tensors on this device can be given to the functions below."""
    return device_for(device).ops.hpu is not None


def hpu_ops(device: torch.device) -> Any:
    """The device's `ops.hpu`, in a way that torch.compile can follow."""
    return torch.ops.hpu_attn_shapes if _has_only_shapes(device) else torch.ops.hpu


@torch.compiler.assume_constant_result
def _has_only_shapes(device: torch.device) -> bool:
    return isinstance(device_for(device), MetaDevice)


def never_eagerly(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorate a function of an operator that Habana's eager mode lacks. A tensor comes first.

    Outside a graph, as at start-up or with --enforce-eager, it is then compiled on its own.
    """

    @wraps(function)
    def run(first: Tensor, *others: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return function(first, *others)
        return device_for(first.device).graphs.outside_graphs(function)(first, *others)

    return run


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises the last axis of `x` and multiplies by `weight`. The result has x's dtype."""
    # The kernel wants at least three axes, and in float16 the squares could overflow.
    rows = x.reshape(1, -1, x.shape[-1])
    if x.dtype == torch.float16:
        rows = rows.float()
        weight = weight.float()
    normed, _ = hpu_ops(x.device).rms_norm(rows, weight, eps)
    return normed.to(x.dtype).view(x.shape)  # It gives float32 where the two dtypes differ.


def rotary_factors(cos_sin: Tensor, neox_style: bool) -> tuple[Tensor, Tensor]:
    """Gives each rotated channel its own cosine and sine, as [tokens, 1, rotary_dim].

    A row of `cos_sin` holds the cosine of each pair of channels, and then the sine of each. NeoX
    pairs channel i with i + rotary_dim / 2, and GPT-J pairs neighbours.
    """
    tokens, rotary_dim = cos_sin.shape
    by_pair = cos_sin.view(tokens, 2, -1) if neox_style else cos_sin.view(tokens, 2, -1, 1)
    by_channel = torch.cat((by_pair, by_pair), -1).view(tokens, 2, rotary_dim)
    return by_channel[:, :1], by_channel[:, 1:]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, neox_style: bool) -> Tensor:
    """Rotates the first channels of [tokens, heads, head_size] by `rotary_factors`."""
    rotary_dim = cos.shape[-1]
    mode = _BLOCKWISE if neox_style else _PAIRWISE
    if rotary_dim < x.shape[-1]:
        rotated = rotate(x[..., :rotary_dim], cos, sin, neox_style)
        return torch.cat((rotated, x[..., rotary_dim:]), -1)
    return hpu_ops(x.device).rotary_pos_embedding(x, sin, cos, None, 0, mode)
