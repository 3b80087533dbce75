"""Linear layers with FP8 (e4m3) weights. Every scale is a float32 tensor, so graphs are shared."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hpu_attn.attention.cache.fp8 import quantise
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.device.hpu_layers import has_fused_layers, hpu_ops

_LEAST_PEAK = 1e-12  # A row of zeros needs a scale too.
_BYTES_AT_ONCE = 2**16  # So many stay in the processor's cache.


class Fp8Weight(NamedTuple):
    """A matrix, or a stack of them. It stands for `values` times `scale`."""

    values: Tensor  # [..., out, in]
    scale: Tensor  # [..., out], or with `block_width` [..., out, blocks]
    block_width: int | None = None  # the columns that share a scale, if not all do

    def dense(self, dtype: torch.dtype) -> Tensor:
        scale = self.scale[..., None]
        if self.block_width:
            scale = scale.expand(*self.scale.shape, self.block_width).flatten(-2)
            scale = scale[..., : self.values.shape[-1]]  # The last block may be narrower.
        return (self.values.float() * scale).to(dtype)


def to_fp8(x: Tensor, scale: Tensor, maximum: float) -> Tensor:
    """x / scale, saturated at the device's largest FP8 number."""
    if has_fused_layers(x.device):
        cast = hpu_ops(x.device).cast_to_fp8_v2.default
        return cast(x, scale.reciprocal(), False, False, FP8)[0]
    return quantise(x, scale, maximum)


def row_scales(x: Tensor, maximum: float) -> Tensor:
    """[..., 1]: the scales at which each row just fills the range.

    One scale for a whole batch would let a request, or padding, change the others' results.
    """
    return x.abs().amax(-1, keepdim=True).float().clamp(min=_LEAST_PEAK) / maximum


def rounded_by_row(weight: Tensor, maximum: float) -> Fp8Weight:
    scale = row_scales(weight, maximum)
    return Fp8Weight(quantise(weight, scale, maximum), scale.squeeze(-1))


def needs_halving(maximum: float) -> bool:
    """Whether a device of this range needs half of a checkpoint's numbers, and twice its scales.

    Checkpoints are made for a range of 448. Halving rounds only numbers below 1/32.
    """
    return maximum < torch.finfo(FP8).max


def halved(values: Tensor) -> Tensor:
    """Half of each FP8 number on the host, by a table of bytes. Casts are many times slower."""
    halves = values.clone(memory_format=torch.contiguous_format)
    stored = halves.view(-1).view(torch.uint8).numpy().data
    for start in range(0, len(stored), _BYTES_AT_ONCE):
        part = stored[start : start + _BYTES_AT_ONCE]
        part[:] = bytearray(part).translate(_halves())
    return halves


@cache
def _halves() -> bytes:
    every_value = torch.arange(256, dtype=torch.uint8, device="cpu").view(FP8)
    return (every_value.float() / 2).to(FP8).view(torch.uint8).numpy().tobytes()


def fp8_linear(
    x: Tensor,
    weight: Fp8Weight,
    input_scale: Tensor | None,
    maximum: float | None,
    dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """x @ weight.T + bias in `dtype`, with x rounded to FP8 unless `maximum` is None.

    Without an `input_scale` each token gets its own. With one, x may be in FP8 already. The FP8
    product takes no scales by block, so those need a `maximum` of None.
    """
    if maximum is None:
        return functional.linear(x, weight.dense(dtype), bias)
    rows = x.reshape(-1, x.shape[-1])
    scale = row_scales(rows, maximum) if input_scale is None else input_scale
    if rows.dtype != FP8:
        rows = to_fp8(rows, scale, maximum)
    if has_fused_layers(x.device):
        result = hpu_ops(x.device).fp8_gemm_v2.default(
            rows, False, weight.values, True, None, dtype, scale, weight.scale, bias, False
        )
    else:
        result = functional.linear(rows.float(), weight.values.float()) * scale * weight.scale
        result = (result if bias is None else result + bias).to(dtype)
    # An all-reduce may follow, and in lazy mode a view before it would cost two more launches.
    return result if x.dim() == 2 else result.view(*x.shape[:-1], -1)
