"""Runs routing and each kind of experts on the card, against a float64 loop on the host.

The card holds only the later experts, as a rank does under expert parallelism.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.ops.biased_experts import ALPHA, LIMIT
from hpu_attn.ops.experts import Products, mix, unquantized_products
from hpu_attn.ops.fp8 import Fp8Weight, rounded_by_row
from hpu_attn.ops.fp8_experts import Fp8Experts, biased_fp8_products
from hpu_attn.ops.int4_experts import int4_products
from hpu_attn.ops.mxfp4 import BLOCK, EXPONENT_BIAS, Mxfp4Weight, mxfp4_products
from hpu_attn.ops.routing import Routing
from hpu_attn.tools.doctor.layer_checks import random_int4
from hpu_attn.tools.doctor.trials import FP8_TOLERANCE, TOLERANCE, Mode

_FIRST_HELD = 2
_NUM_HELD = 16
_TOP_K = 3  # So each token chooses at least one of those that are held.
_HIDDEN = 256
_INNER = 128
# One token gathers its experts, if they are in FP8 or int4, or unquantized with biases.
_TOKEN_COUNTS = {"one token": 1, "a prompt": 24}
_INPUT_PEAK = 8.0
_INNER_PEAK = 32.0  # for static scales; above every number that occurs

_Expert = Callable[[int, Tensor], Tensor]  # from a held expert's number and one token, in float64


class _Weights(NamedTuple):
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor
    down_bias: Tensor


def check_experts(mode: Mode) -> str:
    weights = _random_weights()
    products = unquantized_products(
        mode.upload(weights.gate_up), mode.upload(weights.down), _FIRST_HELD
    )
    return _compare(mode, {"": products}, _swiglu(weights.gate_up, weights.down), TOLERANCE)


def check_biased_experts(mode: Mode) -> str:
    weights = _random_weights()
    gate_up, down, gate_up_bias, down_bias = map(mode.upload, weights)
    products = unquantized_products(gate_up, down, _FIRST_HELD, (gate_up_bias, down_bias))
    return _compare(mode, {"": products}, _clamped_swiglu(weights), TOLERANCE)


def check_int4_experts(mode: Mode) -> str:
    gate_up, dense_gate_up = random_int4(mode, 128, _NUM_HELD, 2 * _INNER, _HIDDEN)
    down, dense_down = random_int4(mode, 32, _NUM_HELD, _HIDDEN, _INNER)
    products = int4_products(gate_up, down, _FIRST_HELD, "silu")
    return _compare(mode, {"": products}, _swiglu(dense_gate_up, dense_down), TOLERANCE)


def check_mxfp4_experts(mode: Mode, fp8_maximum: float | None) -> str:
    """With the device's largest FP8 number, they are converted as by --quantization fp8."""
    packed = [_random_mxfp4(2 * _INNER, _HIDDEN), _random_mxfp4(_HIDDEN, _INNER)]
    gate_up, down = (weight.dense(torch.float32) for weight in packed)
    weights = _random_weights()._replace(gate_up=gate_up, down=down)
    biases = mode.upload(weights.gate_up_bias), mode.upload(weights.down_bias)
    if fp8_maximum is None:
        held = [Mxfp4Weight(*map(mode.upload, weight)) for weight in packed]
        products = mxfp4_products(held[0], held[1], _FIRST_HELD, biases)
        return _compare(mode, {"": products}, _clamped_swiglu(weights), TOLERANCE)
    on_host = [weight.in_fp8() for weight in packed]
    in_fp8 = [
        Fp8Weight(mode.upload(weight.values), mode.upload(weight.scale)) for weight in on_host
    ]
    products = biased_fp8_products(in_fp8[0], in_fp8[1], _FIRST_HELD, biases, fp8_maximum)
    return _compare(mode, {"": products}, _clamped_swiglu(weights), FP8_TOLERANCE)


def _random_mxfp4(rows: int, columns: int) -> Mxfp4Weight:
    generator = torch.Generator().manual_seed(columns)
    values = torch.randint(256, (_NUM_HELD, rows, columns // 2), generator=generator)
    exponents = torch.randint(-7, -4, (_NUM_HELD, rows, columns // BLOCK), generator=generator)
    return Mxfp4Weight(values.to(torch.uint8), (exponents + EXPONENT_BIAS).to(torch.uint8))


def _clamped_swiglu(weights: _Weights) -> _Expert:
    def expert(number: int, hidden: Tensor) -> Tensor:
        both = weights.gate_up[number].double() @ hidden + weights.gate_up_bias[number]
        gate = both[0::2].clamp(max=LIMIT)
        up = both[1::2].clamp(-LIMIT, LIMIT)
        inner = gate / (1 + (-ALPHA * gate).exp()) * (up + 1)
        return weights.down[number].double() @ inner + weights.down_bias[number]

    return expert


def check_fp8_experts(mode: Mode, maximum: float) -> str:
    weights = _random_weights()
    on_host = [rounded_by_row(weight, maximum) for weight in (weights.gate_up, weights.down)]
    gate_up, down = (
        Fp8Weight(mode.upload(weight.values), mode.upload(weight.scale)) for weight in on_host
    )
    input_scale = mode.upload(torch.tensor(_INPUT_PEAK / maximum))
    inner_scales = mode.upload(torch.linspace(1, 2, _NUM_HELD) * _INNER_PEAK / maximum)
    dynamic = Fp8Experts(gate_up, down, None, None, maximum, _FIRST_HELD)
    static = Fp8Experts(gate_up, down, input_scale, inner_scales, maximum, _FIRST_HELD)
    widened = Fp8Experts(gate_up, down, None, None, None, _FIRST_HELD)
    kinds = {
        " with dynamic scales": dynamic.products(),
        " with static scales": static.products(),
        " with unquantized inputs": widened.products(),
    }
    dense = [weight.values.double() * weight.scale[..., None] for weight in on_host]
    return _compare(mode, kinds, _swiglu(dense[0], dense[1]), FP8_TOLERANCE)


def _random_weights() -> _Weights:
    generator = torch.Generator().manual_seed(0)

    def random(deviation: float, *shape: int) -> Tensor:
        return (deviation * torch.randn(_NUM_HELD, *shape, generator=generator)).bfloat16()

    return _Weights(
        gate_up=random(_HIDDEN**-0.5, 2 * _INNER, _HIDDEN),
        down=random(_INNER**-0.5, _HIDDEN, _INNER),
        gate_up_bias=random(4, 2 * _INNER),  # Some channels then reach the activation's limits.
        down_bias=random(4, _HIDDEN),
    )


def _swiglu(gate_up: Tensor, down: Tensor) -> _Expert:
    def expert(number: int, hidden: Tensor) -> Tensor:
        gate, up = (gate_up[number].double() @ hidden).chunk(2)
        return down[number].double() @ (gate / (1 + (-gate).exp()) * up)

    return expert


def _compare(mode: Mode, kinds: dict[str, Products], expert: _Expert, tolerance: float) -> str:
    """Run each kind of products on one token, and on a prompt."""
    generator = torch.Generator().manual_seed(1)
    inputs = []
    expected: dict[str, Tensor] = {}
    for title, tokens in _TOKEN_COUNTS.items():
        hidden = torch.randn(tokens, _HIDDEN, generator=generator).bfloat16()
        # Evenly spaced, so that no rounding changes the choice.
        logits = torch.rand(tokens, _FIRST_HELD + _NUM_HELD, generator=generator).argsort(-1) / 2
        inputs += [hidden, logits]
        mixed = _mixed_by_hand(expert, hidden, logits)
        expected |= {f"for {title}{kind}": mixed for kind in kinds}
    routing = Routing(_TOP_K)

    def mixtures(*tensors: Tensor) -> list[Tensor]:
        return [
            mix(products, hidden, *routing.choose(logits))
            for hidden, logits in zip(tensors[0::2], tensors[1::2], strict=True)
            for products in kinds.values()
        ]

    return mode.compare(mixtures, inputs, expected, tolerance)


def _mixed_by_hand(expert: _Expert, hidden: Tensor, logits: Tensor) -> Tensor:
    result = torch.zeros(hidden.shape, dtype=torch.float64)
    for token, row in enumerate(logits.double()):
        chosen = row.numpy().argsort()[-_TOP_K:].tolist()
        for number in chosen:
            if number >= _FIRST_HELD:
                share = row[number].exp() / row[chosen].exp().sum()
                result[token] += share * expert(number - _FIRST_HELD, hidden[token].double())
    return result
