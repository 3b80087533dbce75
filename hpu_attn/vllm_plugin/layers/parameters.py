"""What every format of weights does with a layer's parameters."""

import torch
from torch import Tensor, nn

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.device.registry import device_for

# An error advises these where a quantized matrix cannot be divided among the ranks.
FEWER_RANKS = "a smaller --tensor-parallel-size"
WHOLE_EXPERTS = f"--enable-expert-parallel, or {FEWER_RANKS}"


def unset_mark(dtype: torch.dtype) -> float:
    """A value that no trained weight has. In FP8 every finite value is an ordinary one."""
    if dtype == FP8:
        return torch.nan
    if dtype.is_floating_point:
        return torch.finfo(dtype).min
    return torch.iinfo(dtype).max


def set_parameters(layer: nn.Module, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        layer.register_parameter(name, tensor if tensor is None else nn.Parameter(tensor, False))
    # In lazy mode the tensors that these replace would be held until the work is done.
    device_for(next(layer.parameters()).device).runtime.synchronize()
