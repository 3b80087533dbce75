"""FP8 linear layers and experts on numbers that FP8 holds exactly, against float64."""

import pytest
import torch

from hpu_attn.ops.experts import mix
from hpu_attn.ops.fp8 import Fp8Weight, fp8_linear, halved
from hpu_attn.ops.fp8_experts import Fp8Experts

FP8, MAXIMUM = torch.float8_e4m3fn, 240
MODES = ["static", "dynamic", "blocks"]


def weight_for(mode, *shape, device="cpu"):
    """With 20 columns, the last block of 8 is narrower."""
    width = 8 if mode == "blocks" else None
    scale = torch.rand(*shape[:-1], -(-shape[-1] // 8)) if width else torch.rand(shape[:-1])
    return Fp8Weight(torch.randint(-8, 9, shape).to(device, FP8), scale.to(device) / 8, width)


def layer_for(mode, dtype, device="cpu"):
    """A function of [tokens, 20], its weight and its bias."""
    weight, bias = weight_for(mode, 6, 20, device=device), torch.randn(6).to(device, dtype)
    scale = torch.full((), 0.25, device=device) if mode == "static" else None
    maximum = None if mode == "blocks" else MAXIMUM
    return lambda x: fp8_linear(x, weight, scale, maximum, dtype, bias), weight, bias


def experts_for(mode, dtype, device="cpu"):
    """A function of [4, 20], in which every token chooses both experts."""
    weights = weight_for(mode, 2, 24, 20, device=device), weight_for(mode, 2, 20, 12, device=device)
    scales = torch.full((), 0.25, device=device), torch.rand(2).to(device)
    scales = scales if mode == "static" else (None, None)
    products = Fp8Experts(*weights, *scales, None if mode == "blocks" else MAXIMUM, 0).products()
    ids, shares = torch.tensor([[0, 1]] * 4).to(device), torch.rand(4, 2).to(device, dtype)
    return lambda x: mix(products, x, ids, shares)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", MODES)
def test_a_linear_layer_matches_float64_and_a_static_scale_saturates(mode, dtype):
    torch.manual_seed(0)
    layer, weight, bias = layer_for(mode, dtype)
    x = torch.randint(-8, 9, (2, 3, 20)).double()
    x[..., 0], x[0, 0] = MAXIMUM, 0  # Each token's dynamic scale is a power of two.
    x *= torch.tensor([[1.0], [0.5], [0.125]])
    seen = x.clamp(max=MAXIMUM * 0.25) if mode == "static" else x
    scale = weight.scale[:, torch.arange(20) // 8] if mode == "blocks" else weight.scale[:, None]
    dense = weight.values.double() * scale
    dense = dense.to(dtype).double() if mode == "blocks" else dense
    torch.testing.assert_close(layer(x.to(dtype)), (seen @ dense.T + bias).to(dtype))


@pytest.mark.parametrize("other", [torch.nan, torch.inf, 1e6, 0])
@pytest.mark.parametrize("mode", MODES)
def test_one_token_changes_no_other(mode, other):
    torch.manual_seed(0)
    x = torch.randn(4, 20)
    changed = x.index_fill(0, torch.tensor(0), other)
    for layer in (layer_for(mode, x.dtype)[0], experts_for(mode, x.dtype)):
        assert torch.equal(layer(changed)[1:], layer(x)[1:])


def test_halving_gives_the_bytes_that_floats_give_for_all_256():
    values = torch.arange(256, dtype=torch.uint8).repeat(300).view(FP8).view(300, 16, 16).mT
    halves = halved(values)
    assert torch.equal(halves.view(torch.uint8), (values.double() / 2).to(FP8).view(torch.uint8))
    assert halves.float().nan_to_num().abs().max() == 224
    assert values.float().nan_to_num().abs().max() == 448  # It is as it was.
