"""Linear layers whose weights are four-bit integers, and stay packed on the device."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.device.custom_ops import define_operator
from hpu_attn.device.hpu_layers import has_fused_layers, hpu_ops, never_eagerly
from hpu_attn.ops import int4_cpu
from hpu_attn.ops.int4_matrix import PER_WORD, Int4Matrix, as_words, paired_by_column

_WORDS_AT_ONCE = 2**18  # Repacking takes several copies of so many.


class Int4Weight(NamedTuple):
    """A matrix, or a stack of them, as its device reads it. Rows of zeros may follow its own.

    These shapes are a Gaudi's. The CPU's are in `int4_cpu`.
    """

    values: Tensor  # int32 [..., columns, rows / 8]
    scales: Tensor  # [..., groups, rows], in the model's dtype
    zeros: Tensor | None  # int32 [..., groups, rows / 8]. The CPU has them among its scales.


def repacked(
    joined: Tensor, group_size: int, dtype: torch.dtype, device: torch.device
) -> Int4Weight:
    """Repack a joined `Int4Matrix` or stack on the host, a part at a time, for this device."""
    is_gaudi = has_fused_layers(device)
    unit = PER_WORD if is_gaudi else int4_cpu.block_rows()
    joined = joined.cpu()

    def repack(part: Tensor) -> Int4Weight:
        if padding := -part.shape[-2] % unit:
            part = functional.pad(part, (0, 0, 0, padding))
        matrix = Int4Matrix.of_joined(part, group_size)
        if is_gaudi:
            return _for_gaudi(matrix, dtype)
        return Int4Weight(*int4_cpu.in_blocks(matrix, dtype), None)

    weight = repack(joined.to("meta"))
    if not joined.is_meta:
        weight = _each(weight, lambda tensor: tensor.new_empty(tensor.shape, device="cpu"))
        step = max(1, _WORDS_AT_ONCE // joined[0].numel())
        if joined.dim() == 3:
            _fill(weight, map(repack, joined.split(step)), axes=(0, 0, 0))
        else:
            parts = joined.split(ceil_div(step, unit) * unit)
            _fill(weight, map(repack, parts), axes=(1, 1, 1) if is_gaudi else (0, 1, 1))
    return _each(weight, lambda tensor: tensor.contiguous().to(device))


def _fill(weight: Int4Weight, parts: Iterable[Int4Weight], axes: tuple[int, int, int]) -> None:
    """Lay the parts end to end in the weight, along an axis of each of its tensors."""
    starts = [0, 0, 0]
    for part in parts:
        for index, (whole, piece, axis) in enumerate(zip(weight, part, axes, strict=True)):
            if whole is not None and piece is not None:
                whole.narrow(axis, starts[index], piece.shape[axis]).copy_(piece)
                starts[index] += piece.shape[axis]


def _each(weight: Int4Weight, change: Callable[[Tensor], Tensor]) -> Int4Weight:
    zeros = None if weight.zeros is None else change(weight.zeros)
    return Int4Weight(change(weight.values), change(weight.scales), zeros)


def _for_gaudi(matrix: Int4Matrix, dtype: torch.dtype) -> Int4Weight:
    pairs = matrix.values.view(torch.uint8)
    values = paired_by_column(pairs[..., 0::2, :], pairs[..., 1::2, :])
    zeros = matrix.zeros.mT
    zero_pairs = (zeros[..., 0::2] | (zeros[..., 1::2] << 4)).to(torch.uint8)
    return Int4Weight(
        values=as_words(values),
        scales=matrix.scales.mT.to(dtype),
        zeros=as_words(zero_pairs),
    )


@never_eagerly
def widened(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """One matrix on a Gaudi, as [columns, rows] in the dtype of its scales."""
    return hpu_ops(values.device).convert_from_uint4(values, scales, zeros, scales.dtype)


def int4_linear(
    inputs: Tensor, weight: Int4Weight, rows: int, bias: Tensor | None = None
) -> Tensor:
    """inputs @ weight.T + bias, for a weight of so many rows."""
    if has_fused_layers(inputs.device):
        result = inputs @ widened(*weight)
    else:
        tokens = inputs.reshape(-1, inputs.shape[-1])
        result = _PRODUCT(tokens, weight.values, weight.scales).view(*inputs.shape[:-1], -1)
    if result.shape[-1] > rows:
        result = result[..., :rows].contiguous()
    return result if bias is None else result + bias


_PRODUCT = define_operator(
    "int4_product",
    int4_cpu.product,
    fake=lambda inputs, values, scales: inputs.new_empty(len(inputs), scales.shape[1]),
)
