"""The public merge of two results of attention over different keys."""

import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import FLOATS, check_alike
from hpu_attn.attention.kernels.softmax import HIDDEN
from hpu_attn.config.errors import InputError


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and log-sum-exp over both sets of keys, from those over each.

    Each output `v` is [..., head_size] and each `s` is [...], as from `run(..., return_lse=True)`.
    """
    for name, tensor in (("v_a", v_a), ("s_a", s_a)):
        if not isinstance(tensor, Tensor) or tensor.dtype not in (*FLOATS, torch.float64):
            kind = getattr(tensor, "dtype", type(tensor).__name__)
            raise InputError(f"{name} must be a tensor of floats, not {kind}.")
    if s_a.shape != v_a.shape[:-1] or s_a.device != v_a.device:
        raise InputError(
            f"s_a has shape {list(s_a.shape)} on {s_a.device}, "
            f"but v_a needs {list(v_a.shape[:-1])} on {v_a.device}."
        )
    check_alike("v_b", v_b, "v_a", v_a)
    check_alike("s_b", s_b, "s_a", s_a)

    lse_a = s_a.to(torch.promote_types(s_a.dtype, torch.float32))[..., None]
    lse_b = s_b.to(torch.promote_types(s_b.dtype, torch.float32))[..., None]
    larger = torch.maximum(lse_a, lse_b).clamp(min=HIDDEN)  # Both are -inf where neither has a key.
    weight_a = (lse_a - larger).exp()
    weight_b = (lse_b - larger).exp()
    total = weight_a + weight_b  # at least 1, or 0 where neither has a key
    output = (v_a * weight_a + v_b * weight_b) / total.clamp(min=1)
    return output.to(v_a.dtype), (larger + total.log())[..., 0]
