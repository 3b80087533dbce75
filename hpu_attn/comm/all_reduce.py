"""The collectives of a tensor-parallel model, and the steps that follow an all-reduce.

A Gaudi runs them as vllm-gaudi does: plain and in place, once the queued work has been launched. A
tracer needs the functional forms, since it would lose the wait for a plain one's result.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hpu_attn.config.errors import InputError
from hpu_attn.device.hpu_layers import has_fused_layers, rms_norm
from hpu_attn.device.registry import device_for
from hpu_attn.ops.fp8 import to_fp8

# Torch 2.13 has renamed it, and warns of the older name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def summed(partial: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of `partial` over the ranks. It may overwrite `partial`.

    That should be no view: lazy mode would take two more launches to copy it out and back.
    """
    if _runs_plainly(group):
        partial = partial.contiguous()
        device_for(partial.device).runtime.launch()
        dist.all_reduce(partial, group=group)
        return partial
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(partial, "sum", group.group_name))


def gathered(shard: Tensor, group: ProcessGroup, ranks: int, dim: int) -> Tensor:
    """Every rank's shard, side by side along `dim`."""
    shard = shard.contiguous()
    if _runs_plainly(group):
        # Not `empty`: on a card, a collective into an unwritten tensor has failed within a graph.
        stacked = shard.new_zeros(ranks * len(shard), *shard.shape[1:])
        device_for(shard.device).runtime.launch()
        _all_gather(stacked, shard, group)
    else:
        collectives = torch.ops._c10d_functional
        pending = collectives.all_gather_into_tensor(shard, ranks, group.group_name)
        stacked = collectives.wait_tensor(pending)
    return torch.cat(stacked.chunk(ranks), dim)


def all_reduce_norm(
    partial: Tensor, residual: Tensor, weight: Tensor, eps: float, group: ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Adds the sum of `partial` to `residual`. Gives the result's RMSNorm, and then the result."""
    normed, added = _add_and_norm(partial, residual, weight, eps, group)
    return normed.to(partial.dtype), added


def all_reduce_norm_fp8(
    partial: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    group: ProcessGroup,
    *,
    scale: Tensor,
    fp8_max: float,
) -> tuple[Tensor, Tensor]:
    """As `all_reduce_norm`, with the norm divided by `scale`, saturated at `fp8_max` and in FP8."""
    if scale.numel() != 1 or scale.device != partial.device:
        raise InputError(
            f"scale is {list(scale.shape)} on {scale.device} but must be "
            f"one number on {partial.device}."
        )
    normed, added = _add_and_norm(partial, residual, weight, eps, group)
    return to_fp8(normed, scale, fp8_max), added


def _runs_plainly(group: ProcessGroup) -> bool:
    return not torch.compiler.is_compiling() and dist.get_backend(group) == "hccl"


def _add_and_norm(
    partial: Tensor, residual: Tensor, weight: Tensor, eps: float, group: ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Without the fused operator, the norm stays in float32."""
    if (residual.shape, residual.dtype) != (partial.shape, partial.dtype):
        raise InputError(
            f"residual is {list(residual.shape)} of {residual.dtype} but must be "
            f"{list(partial.shape)} of {partial.dtype}."
        )
    if weight.shape != partial.shape[-1:]:
        raise InputError(
            f"weight has shape {list(weight.shape)} but must be [{partial.shape[-1]}]."
        )
    if has_fused_layers(partial.device):
        added = summed(partial, group) + residual
        return rms_norm(added, weight, eps), added
    hidden = summed(partial, group).float() + residual.float()
    normed = hidden * torch.rsqrt((hidden * hidden).mean(-1, keepdim=True) + eps) * weight.float()
    return normed, hidden.to(residual.dtype)
