"""Runs the runtime's norm, rotary embedding, FP8 and int4 products, against float64 on the host."""

import numpy as np
import torch
from torch import Tensor

from hpu_attn.device.host import built_on_host
from hpu_attn.device.hpu_layers import rms_norm, rotary_factors, rotate
from hpu_attn.ops.fp8 import Fp8Weight, fp8_linear, rounded_by_row
from hpu_attn.ops.int4 import Int4Weight, int4_linear, repacked
from hpu_attn.ops.int4_matrix import GROUP_SIZES, PER_WORD, Int4Matrix
from hpu_attn.tools.doctor.trials import FP8_TOLERANCE, Mode

_TOKENS = 8
_EPSILON = 1e-5
_POSITIONS = 262_144  # well past the angle from which a Gaudi 2's own sines and cosines are wrong
_ROTARY_DIM = 64


def check_norms(mode: Mode) -> str:
    """The smallest tokens here depend on the epsilon, and the largest on a wide sum of squares."""
    generator = torch.Generator().manual_seed(0)
    hidden = _tokens_of_all_sizes(4096, generator)
    weight = torch.randn(4096, generator=generator).bfloat16()
    normed = hidden.double() * (hidden.double().square().mean(-1, keepdim=True) + _EPSILON).rsqrt()
    expected = {
        "with a bfloat16 weight": normed * weight.double(),
        "with Gemma's float32 weight": normed * (weight.double() + 1),
    }

    def norms(hidden: Tensor, weight: Tensor) -> list[Tensor]:
        return [rms_norm(hidden, weight, _EPSILON), rms_norm(hidden, weight.float() + 1, _EPSILON)]

    return mode.compare(norms, [hidden, weight], expected)


def check_rotary(mode: Mode) -> str:
    """The table is built and read as a model's is. The oracle's sines and cosines are NumPy's."""
    frequencies = 10_000 ** -(torch.arange(0, _ROTARY_DIM, 2) / _ROTARY_DIM)

    def build_table() -> Tensor:
        angles = torch.arange(_POSITIONS, dtype=torch.float32)[:, None] * frequencies
        return torch.cat([angles.cos().bfloat16(), angles.sin().bfloat16()], -1)

    table = built_on_host(build_table, mode.device.torch_device)
    positions = torch.linspace(0, _POSITIONS - 1, _TOKENS).long()
    generator = torch.Generator().manual_seed(0)
    heads = torch.randn(_TOKENS, 4, 2 * _ROTARY_DIM, generator=generator).bfloat16()
    narrow_heads = heads[..., :_ROTARY_DIM].contiguous()
    angles = (positions[:, None, None] * frequencies).double().numpy()
    half = _ROTARY_DIM // 2
    expected = {
        "in NeoX's style": _rotated(narrow_heads, angles, slice(half), slice(half, _ROTARY_DIM)),
        "in GPT-J's style on half a head": _rotated(
            heads, angles, slice(0, _ROTARY_DIM, 2), slice(1, _ROTARY_DIM, 2)
        ),
    }

    def rotations(positions: Tensor, narrow_heads: Tensor, heads: Tensor) -> list[Tensor]:
        cos_sin = table.index_select(0, positions)
        return [
            rotate(narrow_heads, *rotary_factors(cos_sin, True), True),
            rotate(heads, *rotary_factors(cos_sin, False), False),
        ]

    error = mode.compare(rotations, [positions, narrow_heads, heads], expected)
    return f"{error} at positions up to {_POSITIONS - 1:,}"


def _rotated(heads: Tensor, angles: np.ndarray, real: slice, imaginary: slice) -> Tensor:
    """Each pair of channels is a complex number, which turns by its angle."""
    result = heads.double().numpy()
    turned = (result[..., real] + 1j * result[..., imaginary]) * np.exp(1j * angles)
    result[..., real] = turned.real
    result[..., imaginary] = turned.imag
    return torch.from_numpy(result)


def check_fp8_products(mode: Mode, maximum: float) -> str:
    """Each row of the weight reaches the profile's largest FP8 number."""
    generator = torch.Generator().manual_seed(0)
    uneven = _tokens_of_all_sizes(512, generator)
    even = torch.randn(_TOKENS, 512, generator=generator).bfloat16()
    channel_sizes = torch.logspace(-2, -1, 256)[:, None]
    on_host = rounded_by_row(torch.randn(256, 512, generator=generator) * channel_sizes, maximum)
    weight = Fp8Weight(mode.upload(on_host.values), mode.upload(on_host.scale))
    input_scale = mode.upload(even.abs().max().float() / maximum)
    bias = torch.randn(256, generator=generator).bfloat16()
    dense = on_host.values.double() * on_host.scale[:, None]
    expected = {
        "with a scale for each token": uneven.double() @ dense.T,
        "with a static scale and a bias": even.double() @ dense.T + bias,
    }

    def products(uneven: Tensor, even: Tensor, bias: Tensor) -> list[Tensor]:
        return [
            fp8_linear(uneven, weight, None, maximum, torch.bfloat16),
            fp8_linear(even, weight, input_scale, maximum, torch.bfloat16, bias),
        ]

    return mode.compare(products, [uneven, even, bias], expected, FP8_TOLERANCE / 2)


def check_int4_products(mode: Mode) -> str:
    inputs = _tokens_of_all_sizes(512, torch.Generator().manual_seed(0))
    weights = []
    expected = {}
    for size in GROUP_SIZES:
        weight, dense = random_int4(mode, size, 256, 512)
        weights.append(weight)
        expected[f"in groups of {size}"] = inputs.double() @ dense.T

    def products(inputs: Tensor) -> list[Tensor]:
        return [int4_linear(inputs, weight, 256) for weight in weights]

    return mode.compare(products, [inputs], expected)


def random_int4(mode: Mode, group_size: int, *shape: int) -> tuple[Int4Weight, Tensor]:
    """A matrix or stack on the device, and in float64. Many values are below their zero points."""
    generator = torch.Generator().manual_seed(group_size)
    columns = shape[-1]
    in_words = (*shape[:-1], columns // PER_WORD)
    by_group = (*shape[:-1], columns // group_size)
    sizes = (1 + torch.rand(by_group, generator=generator)) / 8 / columns**0.5
    matrix = Int4Matrix(
        values=torch.randint(-(2**31), 2**31, in_words, generator=generator).int(),
        scales=sizes.bfloat16().float(),
        zeros=torch.randint(16, by_group, generator=generator).int(),
    )
    weight = repacked(matrix.joined(), group_size, torch.bfloat16, mode.device.torch_device)
    return weight, matrix.dense().double()


def _tokens_of_all_sizes(channels: int, generator: torch.Generator) -> Tensor:
    sizes = torch.logspace(-3, 3, _TOKENS)[:, None]
    return (torch.randn(_TOKENS, channels, generator=generator) * sizes).bfloat16()
