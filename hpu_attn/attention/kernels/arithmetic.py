"""The steps of the portable kernel that each kind of device does in its own way."""

import math
from typing import Any

import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.config.settings import Precision
from hpu_attn.device.base import Device
from hpu_attn.device.cpu import CpuDevice

# Weights of at most 1 are scaled by this on their way to FP8, so that small ones do not vanish.
_FP8_WEIGHT_SCALE = 128.0
_FP8_QUERY_PEAK = 240.0  # the largest FP8 number that every Gaudi has
_LEAST_PEAK = 1e-12  # A query of zeros needs a scale too.


class Arithmetic:
    """How a device with a matrix engine multiplies, such as a Gaudi.

    Products are batched: [n, kv_heads, i, k] @ [n, kv_heads, k, j]. The right factor is a strided
    view of K or V, which the engine reads where it lies.
    """

    tile_elements = 2**28  # the most in a gathered copy of K or V, or twice the most logits
    reads_slices_whole = True  # The contiguous path's slice is not cut into tiles.
    merges_by_product = True  # A row's entries are summed by a one-hot matrix, not by a scatter.
    has_cpu_flash = False

    def __init__(self, device: Device, precision: Precision) -> None:
        self._device = device
        self._precision = precision
        self.hpu_ops: Any = device.ops.hpu  # torch.ops.hpu, or None on another device

    def precision(self, dtype: torch.dtype) -> Precision:
        """Return the level of precision for queries of this dtype."""
        return self._precision if dtype == torch.bfloat16 else Precision.EXACT

    def multiplies_in_fp8(self, dtype: torch.dtype, stored: torch.dtype) -> bool:
        """Whether queries of `dtype` meet a cache of the dtype `stored` without widening it."""
        may_round = self.precision(dtype) != Precision.EXACT
        return stored == FP8 and may_round and self.hpu_ops is not None

    def prescale(self, query: Tensor, scale: float) -> tuple[Tensor, float]:
        """Return the query for `products`, and what is left of the `scale` to apply to them.

        Below the exact level the query takes the scale, which spares a pass over the logits.
        """
        if self.precision(query.dtype) == Precision.EXACT:
            return query, scale
        return query * scale, 1.0

    def quantise_query(self, query: Tensor, scale: float | Tensor) -> tuple[Tensor, Tensor]:
        """Return the query for `fp8_products`, and for each head the scale of its products.

        Each head is stretched to fill the range, so none saturates and none vanishes.
        """
        peaks = query.abs().amax(-1, keepdim=True).float().clamp(min=_LEAST_PEAK)
        head_scales = peaks / _FP8_QUERY_PEAK
        return self._to_fp8(query, head_scales.reciprocal()), head_scales * scale

    def fp8_products(self, query: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
        """Do what `products` does, for two factors in FP8. `scales` is [n, kv_heads, i, 1]."""
        dtype = torch.bfloat16 if self._precision == Precision.DEFAULT else torch.float32
        return self._fp8_matmul(query, keys, dtype, left_scale=scales, right_scale=None)

    def products(self, query: Tensor, keys: Tensor) -> Tensor:
        """Return q.k, in bfloat16 at the default level and otherwise in float32."""
        precision = self.precision(query.dtype)
        if precision == Precision.EXACT:
            return query.float() @ keys.float()
        if precision == Precision.FLOAT32:
            return self._device.ops.float32_product(query, keys.to(query.dtype))
        return query @ keys.to(query.dtype)

    def as_weights(self, weights: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the softmax's weights in the dtype in which they meet V."""
        return weights.to(dtype) if dtype == torch.bfloat16 else weights

    def weigh(self, weights: Tensor, values: Tensor) -> Tensor:
        """Return weights @ values, in `merge_dtype`."""
        if self.multiplies_in_fp8(weights.dtype, values.dtype):
            weights = self._to_fp8(weights, _FP8_WEIGHT_SCALE)
            return self._fp8_matmul(
                weights, values, torch.bfloat16, left_scale=1 / _FP8_WEIGHT_SCALE, right_scale=1.0
            )
        if weights.dtype == self.merge_dtype(weights.dtype):
            return weights @ values.to(weights.dtype)
        return self._device.ops.float32_product(weights, values.to(weights.dtype))

    def merge_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which a row's entries are summed, for queries of `dtype`."""
        return torch.float32 if self.precision(dtype) == Precision.EXACT else dtype

    @staticmethod
    def exp_(exponents: Tensor) -> Tensor:
        """Take the exponential in place."""
        return exponents.exp_()

    def _to_fp8(self, numbers: Tensor, factor: float | Tensor) -> Tensor:
        """Round `numbers * factor`. The two flags turn off stochastic rounding and the maximum."""
        return self.hpu_ops.cast_to_fp8_v2(numbers, factor, False, False, FP8)[0]

    def _fp8_matmul(
        self,
        left: Tensor,
        right: Tensor,
        dtype: torch.dtype,
        left_scale: float | Tensor,
        right_scale: float | None,
    ) -> Tensor:
        """Neither factor is transposed, and nothing is added to the product."""
        return self.hpu_ops.fp8_gemm_v2(
            left, False, right, False, None, dtype, left_scale, right_scale
        )


class CpuArithmetic(Arithmetic):
    """A CPU does all in float32, since it rounds the products of narrower types for no gain."""

    tile_elements = 2**20  # A gathered or widened tile is read again while it is still in cache.
    reads_slices_whole = False
    merges_by_product = False
    has_cpu_flash = True

    def products(self, query: Tensor, keys: Tensor) -> Tensor:
        # One matmul over blocks and heads would first copy K or V into head-major order. One per
        # head reads them where they lie.
        by_head = zip(query.float().unbind(1), keys.float().unbind(1), strict=True)
        return torch.stack([torch.bmm(left, right) for left, right in by_head], 1)

    def as_weights(self, weights: Tensor, dtype: torch.dtype) -> Tensor:
        return weights

    def weigh(self, weights: Tensor, values: Tensor) -> Tensor:
        return self.products(weights, values)

    @staticmethod
    def exp_(exponents: Tensor) -> Tensor:
        # torch's exp takes a path ten times slower where it underflows, as every masked slot does.
        return exponents.mul_(math.log2(math.e)).exp2_()


def arithmetic_for(device: Device, precision: Precision) -> Arithmetic:
    if isinstance(device, CpuDevice):
        return CpuArithmetic(device, Precision.EXACT)
    return Arithmetic(device, precision)
