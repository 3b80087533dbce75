"""Each build's layers give what float64 gives, rounded once."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_attn import native
from hpu_attn.native.layers import DTYPES, PackedLinear, rms_norm, rotate, silu_and_multiply

pytestmark = pytest.mark.parametrize("build", native.runnable_builds())
dtypes = st.sampled_from(DTYPES)
# Around the edges of vectors, panels, tiles and blocks of rows.
sizes = st.integers(1, 70) | st.sampled_from([96, 576, 1031])
counts = st.integers(0, 26) | st.sampled_from([49, 130, 700])


def random(*shape, dtype):
    """Its rows lie apart, between NaNs, as those of a view may."""
    generator = torch.Generator().manual_seed(sum(shape))
    wide = torch.full((*shape[:-1], shape[-1] + 3), math.nan, dtype=dtype)
    view = wide[..., 1:-2]
    return view.copy_(torch.randn(shape, generator=generator))


def check(result, expected, dtype, error=1e-5):
    assert result.dtype == dtype
    rounding = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(result.double(), expected, rtol=rounding + 1e-6, atol=error)


@settings(max_examples=60)
@given(rows=counts, columns=sizes, depth=sizes, dtype=dtypes, stored=dtypes, biased=st.booleans())
def test_a_linear_layer_is_the_oracles(build, rows, columns, depth, dtype, stored, biased):
    weight = (random(columns, depth, dtype=stored) / math.sqrt(depth)).to(dtype)
    x = random(rows, depth, dtype=dtype)
    bias = random(columns, dtype=dtype) if biased else None
    expected = x.double() @ weight.double().T + (bias.double() if biased else 0)
    check(PackedLinear(weight, build)(x, bias), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rows_product_does_not_depend_on_the_rows_beside_it(build, dtype):
    linear = PackedLinear(random(4200, 45, dtype=dtype), build)
    x = random(2, 15, 45, dtype=dtype)
    x[0, 3] = math.nan
    together = linear(x)
    assert together.isnan().any(2).nonzero().tolist() == [[0, 3]]
    assert torch.equal(together[1, 4], linear(x[1, 4]))


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("depth", [768, 4096, 14336])
def test_a_long_sum_of_one_sign_is_within_three_roundings(build, depth, stored):
    """GPT-2's logits are such sums. One running sum would be off by 5 to 24, on average."""
    weight = random(256, depth, dtype=stored).abs().float()
    x = random(7, depth, dtype=torch.float32).abs()
    expected = x.double() @ weight.double().T
    error = (PackedLinear(weight, build)(x) / expected - 1).abs().mean()
    assert error < 3 * torch.finfo(torch.float32).eps / 2


def test_a_linear_layer_refuses_rows_of_another_size(build):
    with pytest.raises(ValueError, match=r"takes \[\.\.\., 8\].*\[2, 9\]"):
        PackedLinear(torch.ones(4, 8), build)(torch.ones(2, 9))


@settings(max_examples=30)
@given(rows=counts, size=sizes, dtype=dtypes, with_residual=st.booleans())
def test_a_norm_is_the_oracles(build, rows, size, dtype, with_residual):
    x, residual = random(2, rows, 2, size, dtype=dtype)
    weight = random(size, dtype=dtype)
    added = x.double() + with_residual * residual.double()
    expected = torch.nn.functional.rms_norm(added, [size], weight.double(), 1e-3)
    if with_residual:
        normed, own_added = rms_norm(x, residual, weight, 1e-3, build)
        check(own_added, added, dtype)
    else:
        normed = rms_norm(x, None, weight, 1e-3, build)
    check(normed, expected, dtype)


@settings(max_examples=30)
@given(
    rows=counts,
    pairs=st.integers(1, 40),
    rest=st.integers(0, 9),
    dtype=dtypes,
    neox_style=st.booleans(),
)
def test_a_rotation_is_a_product_of_complex_numbers(build, rows, pairs, rest, dtype, neox_style):
    head_size = 2 * pairs + rest
    x = random(rows, 3 * head_size, dtype=dtype)
    table = random(11, 2 * pairs, dtype=dtype)
    positions = torch.arange(rows) * 7 % 11
    expected = x.double().unflatten(1, (3, head_size)).clone()
    real = slice(0, pairs) if neox_style else slice(0, 2 * pairs, 2)
    imaginary = slice(pairs, 2 * pairs) if neox_style else slice(1, 2 * pairs, 2)
    factors = torch.complex(*table.double()[positions, None].chunk(2, -1))
    rotated = torch.complex(expected[..., real], expected[..., imaginary]) * factors
    expected[..., real] = rotated.real
    expected[..., imaginary] = rotated.imag
    check(rotate(x, positions, table, head_size, neox_style, build), expected.flatten(1), dtype)


@pytest.mark.parametrize("position", [-1, 11])
def test_a_position_outside_the_table_is_refused(build, position):
    with pytest.raises(IndexError, match=f"Position {position} is outside"):
        rotate(torch.ones(1, 4), torch.tensor([position]), torch.ones(11, 4), 4, True, build)


@settings(max_examples=30)
@given(rows=counts, size=sizes, dtype=dtypes, scale=st.sampled_from([1, 100]))
def test_a_gate_is_the_oracles(build, rows, size, dtype, scale):
    x = random(rows, 2 * size, dtype=dtype)
    x[:, :size] *= scale
    gates, factors = x.double().chunk(2, 1)
    check(silu_and_multiply(x, build), torch.nn.functional.silu(gates) * factors, dtype)


def test_a_layer_may_have_no_width(build):
    empty = torch.ones(2, 3, 0)
    assert silu_and_multiply(empty, build).shape == empty.shape
    assert rms_norm(empty, None, torch.ones(0), 1e-3, build).shape == empty.shape
