"""All-reduce and the steps that follow it in a transformer, into outputs that the caller owns.

Each function serves warm-up, capture and replay alike. None changes its inputs, unless an output
is the same tensor.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hpu_attn.cache.layout import FP8
from hpu_attn.device.hpu_layers import has_fused_layers, rms_norm
from hpu_attn.device.registry import device_for
from hpu_attn.errors import InputError
from hpu_attn.ops.fp8 import to_fp8


def summed(partial: Tensor, group: ProcessGroup) -> Tensor:
    """The functional collective: a trace of dist.all_reduce would lose the wait for its result."""
    if not torch.compiler.is_compiling():
        device_for(partial.device).runtime.launch()  # Lazy mode must launch the input's work first.
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(partial, "sum", group.group_name))


def gathered(shard: Tensor, group: ProcessGroup, ranks: int, dim: int) -> Tensor:
    """Every rank's shard, side by side along `dim`."""
    if not torch.compiler.is_compiling():
        device_for(shard.device).runtime.launch()
    collectives = torch.ops._c10d_functional
    stacked = collectives.all_gather_into_tensor(shard.contiguous(), ranks, group.group_name)
    return torch.cat(collectives.wait_tensor(stacked).chunk(ranks), dim)


def all_reduce(partial: Tensor, group: ProcessGroup, *, out: Tensor) -> None:
    _check("out", out, partial)
    out.copy_(summed(partial, group))


def all_reduce_norm(
    partial: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    group: ProcessGroup,
    *,
    residual_out: Tensor,
    norm_out: Tensor,
) -> None:
    """residual_out = sum of `partial` + residual, and norm_out = its RMSNorm. [tokens, hidden]."""
    _check("norm_out", norm_out, partial)
    norm_out.copy_(_add_and_norm(partial, residual, weight, eps, group, residual_out))


def all_reduce_norm_fp8(
    partial: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    group: ProcessGroup,
    *,
    scale: Tensor,
    fp8_max: float,
    residual_out: Tensor,
    quant_out: Tensor,
) -> None:
    """As `all_reduce_norm`, with the norm divided by `scale` and saturated at `fp8_max`."""
    _check("quant_out", quant_out, partial, FP8)
    if scale.numel() != 1 or scale.device != partial.device:
        raise InputError(
            f"scale is {list(scale.shape)} on {scale.device} but must be "
            f"one number on {partial.device}."
        )
    normed = _add_and_norm(partial, residual, weight, eps, group, residual_out)
    quant_out.copy_(to_fp8(normed, scale, fp8_max))


def _add_and_norm(
    partial: Tensor, residual: Tensor, weight: Tensor, eps: float, group: ProcessGroup, out: Tensor
) -> Tensor:
    _check("residual", residual, partial)
    _check("residual_out", out, partial)
    if weight.shape != partial.shape[-1:]:
        raise InputError(
            f"weight has shape {list(weight.shape)} but must be [{partial.shape[-1]}]."
        )
    if has_fused_layers(partial.device):
        added = summed(partial, group) + residual
        out.copy_(added)
        return rms_norm(added, weight, eps)
    hidden = summed(partial, group).float() + residual.float()
    out.copy_(hidden)
    return hidden * torch.rsqrt((hidden * hidden).mean(-1, keepdim=True) + eps) * weight.float()


def _check(name: str, tensor: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (
        like.shape,
        dtype or like.dtype,
        like.device,
    ):
        raise InputError(
            f"{name} is {list(tensor.shape)} of {tensor.dtype} on {tensor.device} but must be "
            f"{list(like.shape)} of {dtype or like.dtype} on {like.device}."
        )
