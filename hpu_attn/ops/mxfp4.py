"""gpt-oss's experts in MXFP4: four-bit floats, with a power of two for each block of 32."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.device.custom_ops import define_operator
from hpu_attn.device.hpu_layers import has_fused_layers, hpu_ops, never_eagerly
from hpu_attn.ops.biased_experts import ALPHA, LIMIT, clamped_swiglu
from hpu_attn.ops.experts import Products, sum_of_chosen
from hpu_attn.ops.fp8 import Fp8Weight

BLOCK = 32
EXPONENT_BIAS = 127
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A number's highest bit is its sign.
_BOTH_MAGNITUDES = 0x77
# A row's largest block reaches 6 * 2**5 = 192 in FP8, which is within every device's range.
_FP8_HEADROOM = 5
_NUMBERS_AT_ONCE = 2**19  # So many stay in the processor's cache.
_PAIR_TYPES = {1: torch.int16, 2: torch.int32, 4: torch.int64}  # by the size of one number


class Mxfp4Weight(NamedTuple):
    """A matrix, or a stack of them."""

    values: Tensor  # uint8 [..., rows, columns / 2], with the earlier column in the low half
    exponents: Tensor  # uint8 [..., rows, columns / 32]

    def dense(self, dtype: torch.dtype) -> Tensor:
        """On the host. Each byte is looked up together with its exponent."""
        by_block = self.values.unflatten(-1, (-1, BLOCK // 2)).int()
        by_block += self.exponents.int()[..., None] * 256
        pairs = _table_of_pairs(dtype).index_select(0, by_block.flatten())
        return pairs.view(dtype).view(*self.values.shape[:-1], -1)

    def in_fp8(self) -> Fp8Weight:
        """On the host, with a power of two for each row.

        It is exact for every block whose exponent is within 13 of its row's largest.
        """
        by_block = self.values.unflatten(-1, (-1, BLOCK // 2))
        is_used = (by_block & _BOTH_MAGNITUDES).view(torch.int64).any(-1)
        exponents = self.exponents.int() * is_used  # A block of zeros may have any exponent.
        largest = torch.where(is_used.any(-1), exponents.amax(-1), EXPONENT_BIAS)
        of_rows = largest - EXPONENT_BIAS - _FP8_HEADROOM
        within_rows = (exponents - of_rows[..., None]).clamp(min=0)
        values = Mxfp4Weight(self.values, within_rows).dense(FP8)
        return Fp8Weight(values, of_rows.float().exp2())


@cache
def _table_of_pairs(dtype: torch.dtype) -> Tensor:
    """For each exponent and then each byte, the byte's two numbers as one integer."""
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float64, device="cpu")
    numbers = torch.cat([magnitudes, -magnitudes])
    every_byte = torch.arange(256, device="cpu")
    pairs = torch.stack([numbers[every_byte & 15], numbers[every_byte >> 4]], -1)
    scales = (every_byte - EXPONENT_BIAS).double().exp2()
    return (scales[:, None, None] * pairs).to(dtype).view(_PAIR_TYPES[dtype.itemsize]).flatten()


def mxfp4_products(
    gate_up: Mxfp4Weight, down: Mxfp4Weight, first: int, biases: tuple[Tensor, Tensor]
) -> Products:
    """For the experts from id `first` on. An expert's gate and up rows alternate."""
    if has_fused_layers(down.values.device):
        return _OnGaudi(gate_up, down, first, biases)

    def on_cpu(inputs: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return _EXPERTS(inputs, ids - first, weights, *gate_up, *down, *biases)

    return on_cpu


class _OnGaudi:
    """Habana's operator widens the experts that were chosen. It takes only bfloat16."""

    def __init__(
        self, gate_up: Mxfp4Weight, down: Mxfp4Weight, first: int, biases: tuple[Tensor, Tensor]
    ) -> None:
        # The operator takes a tensor for each expert. Within a graph, these views could be copies.
        stacks = gate_up.values, down.values, *biases, gate_up.exponents, down.exponents
        self._lists = [stack.unbind() for stack in stacks]
        self._first = first

    def __call__(self, inputs: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return _by_operator(inputs, ids.int(), weights, self._lists, self._first)


@never_eagerly
def _by_operator(
    inputs: Tensor, ids: Tensor, weights: Tensor, lists: list[tuple[Tensor, ...]], first: int
) -> Tensor:
    return hpu_ops(inputs.device).mixture_of_experts.bias_mxfp4_fused_weights(
        inputs,
        ids,
        weights,
        *lists,
        block_size=BLOCK,
        permuted_weights=True,
        experts_min=first,
        experts_max=first + len(lists[0]) - 1,
        is_fp4=True,
        alpha=ALPHA,
        limit=LIMIT,
    )


def _linear(inputs: Tensor, values: Tensor, exponents: Tensor, bias: Tensor) -> Tensor:
    step = max(1, _NUMBERS_AT_ONCE // inputs.shape[1])
    results = []
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        weight = Mxfp4Weight(values[rows], exponents[rows]).dense(inputs.dtype)
        results.append(linear(inputs, weight, bias[rows]))
    return torch.cat(results, 1)


def _one_by_one(
    inputs: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_exponents: Tensor,
    down: Tensor,
    down_exponents: Tensor,
    gate_up_bias: Tensor,
    down_bias: Tensor,
) -> Tensor:
    def expert(number: int, rows: Tensor) -> Tensor:
        both = _linear(rows, gate_up[number], gate_up_exponents[number], gate_up_bias[number])
        inner = clamped_swiglu(both)
        return _linear(inner, down[number], down_exponents[number], down_bias[number])

    return sum_of_chosen(expert, len(down), inputs, ids, weights)


_EXPERTS = define_operator(
    "mxfp4_experts", _one_by_one, fake=lambda inputs, *others: inputs.new_empty(inputs.shape)
)
