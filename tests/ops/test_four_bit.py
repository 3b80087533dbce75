"""Products with int4 and MXFP4 weights, against float64. Those of layers run on the double too."""

from itertools import pairwise

import pytest
import torch

from hpu_attn.ops import int4, int4_cpu, mxfp4
from hpu_attn.ops.experts import mix
from hpu_attn.ops.fp8_experts import biased_fp8_products
from hpu_attn.ops.int4 import int4_linear, repacked
from hpu_attn.ops.int4_experts import int4_products
from hpu_attn.ops.int4_matrix import Int4Matrix
from hpu_attn.ops.mxfp4 import Mxfp4Weight, mxfp4_products
from hpu_attn.ops.routing import Routing
from tests.four_bit import random_mxfp4

CPU = torch.device("cpu")
EXPERTS, HIDDEN, INNER, TOP_K = 16, 96, 32, 2
ERRORS = {torch.float32: 1e-6, torch.bfloat16: 1e-2}
each_dtype = pytest.mark.parametrize("dtype", ERRORS)
each_kind = pytest.mark.parametrize("kind", ["int4", "mxfp4", "mxfp4 in FP8"])


def random_int4(*shape, group_size=32, dtype=torch.float32, device=CPU):
    """The weight as the device reads it, and in float64. Some scales are negative."""
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randint(16, shape, generator=generator)
    by_group = (*shape[:-1], shape[-1] // group_size)
    zeros = torch.randint(16, by_group, generator=generator)
    scales = (torch.randn(by_group, generator=generator) / 50).half().float()
    words = sum(values[..., i::8] << (4 * i) for i in range(8)).int()
    steps = values - zeros.repeat_interleave(group_size, -1)
    dense = steps * scales.double().repeat_interleave(group_size, -1)
    joined = Int4Matrix(words, scales, zeros.int()).joined()
    return repacked(joined, group_size, dtype, device), dense


def relative_error(result, expected):
    return ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@each_dtype
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(("rows", "group_size"), [(128, 128), (200, 32), (3, 64)])
def test_an_int4_linear_matches_float64(dtype, tokens, rows, group_size, monkeypatch):
    monkeypatch.setattr(int4_cpu, "_NUMBERS_AT_ONCE", 128 * 256)
    monkeypatch.setattr(int4, "_WORDS_AT_ONCE", 2000)
    weight, dense = random_int4(rows, 256, group_size=group_size, dtype=dtype)
    torch.manual_seed(0)
    inputs = torch.randn(2, tokens, 256).to(dtype)
    bias = (torch.randn(rows) + 8).to(dtype)
    result = int4_linear(inputs, weight, rows, bias)
    assert result.dtype == dtype
    assert relative_error(result, inputs.double() @ dense.T + bias) < ERRORS[dtype]


class Layer:
    def __init__(self, kind, dtype=torch.bfloat16, device=CPU):
        self.kind = kind
        shapes = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
        torch.manual_seed(0)
        self.biases = [(3 * torch.randn(shape[:2])).to(dtype) for shape in shapes]
        self._device = device
        if kind == "int4":
            made = [random_int4(*shape, dtype=dtype, device=device) for shape in shapes]
        else:
            made = [random_mxfp4(*shape) for shape in shapes]
            made = [(Mxfp4Weight(x.flatten(-2), scales), dense) for x, scales, dense in made]
        self.weights, self.dense = zip(*made, strict=True)
        if kind == "mxfp4 in FP8":
            self.weights = [weight.in_fp8() for weight in self.weights]

    def products(self, first=0, end=EXPERTS):
        def held(tensor):
            return None if tensor is None else tensor[first:end].to(self._device)

        gate_up, down = (type(weight)(*map(held, weight)) for weight in self.weights)
        biases = tuple(map(held, self.biases))
        if self.kind == "int4":
            return int4_products(gate_up, down, first, "silu")
        if self.kind == "mxfp4":
            return mxfp4_products(gate_up, down, first, biases)
        return biased_fp8_products(gate_up, down, first, biases, 240)

    def expert(self, number, token):
        gate_up, down = (weight[number].double() for weight in self.dense)
        if self.kind == "int4":
            gate, up = (gate_up @ token).view(2, INNER)
            return down @ (gate / (1 + (-gate).exp()) * up)
        gate, up = (gate_up @ token + self.biases[0][number]).view(INNER, 2).T
        gate = gate.clip(None, 7)
        inner = gate / (1 + (-1.702 * gate).exp()) * (up.clip(-7, 7) + 1)
        return down @ inner + self.biases[1][number]

    def expected(self, inputs, ids, weights):
        total = torch.zeros(inputs.shape, dtype=torch.float64)
        for row, token in enumerate(inputs.double()):
            for number, weight in zip(ids[row].tolist(), weights[row].tolist(), strict=True):
                total[row] += weight * self.expert(number, token)
        return total


def routed(tokens, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(tokens)
    logits = torch.randn(tokens, EXPERTS, generator=generator)
    return torch.randn(tokens, HIDDEN, generator=generator).to(dtype), *Routing(TOP_K).choose(
        logits
    )


@pytest.mark.parametrize(
    ("kind", "dtype", "error"),
    [
        ("int4", torch.float32, 1e-6),
        ("int4", torch.bfloat16, 0.02),
        ("mxfp4", torch.bfloat16, 0.02),
        ("mxfp4 in FP8", torch.bfloat16, 0.08),  # Its inputs are rounded twice, by 0.03 each.
    ],
)
@pytest.mark.parametrize("tokens", [1, 13])
def test_the_ranks_experts_add_up_to_those_of_float64(kind, dtype, error, tokens, monkeypatch):
    monkeypatch.setattr(int4, "_WORDS_AT_ONCE", 3000)
    monkeypatch.setattr(mxfp4, "_NUMBERS_AT_ONCE", 2000)
    layer = Layer(kind, dtype)
    step = routed(tokens, dtype)
    parts = [mix(layer.products(*ends), *step) for ends in pairwise([0, 8, 16])]
    assert parts[0].dtype == dtype
    assert relative_error(sum(parts), layer.expected(*step)) < error


@each_kind
@pytest.mark.parametrize("tokens", [2, 13])
def test_a_token_that_is_not_finite_gets_nan_and_changes_no_other(kind, tokens):
    products = Layer(kind).products()
    inputs, *choice = routed(tokens)
    clean = mix(products, inputs, *choice)
    inputs[0, 3] = torch.inf
    result = mix(products, inputs, *choice)
    assert result[0].isnan().all()
    assert torch.equal(result[1:], clean[1:])


def test_the_cpu_multiplies_only_by_the_experts_that_were_chosen(monkeypatch):
    calls = []
    for module, name in ((int4_cpu, "product"), (mxfp4, "_linear")):
        plain = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, plain=plain: calls.append(1) or plain(*x))
    for kind in ("int4", "mxfp4"):
        mix(Layer(kind).products(), *routed(1))
    assert len(calls) == 2 * 2 * TOP_K


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="It is for x86."
)
def test_a_decode_in_bfloat16_widens_nothing(monkeypatch):
    monkeypatch.delattr(int4_cpu, "_widened")
    weight, dense = random_int4(64, 64, dtype=torch.bfloat16)
    result = int4_linear(torch.ones(8, 64).bfloat16(), weight, 64)
    assert relative_error(result, dense.sum(1)) < 0.02


def test_mxfp4_is_exact_in_fp8_for_blocks_within_13_powers_of_two_of_their_rows_largest():
    blocks, _, _ = random_mxfp4(1, 4, 16 * 32)
    exponents = torch.tensor([*range(100, 114), 113, 140], dtype=torch.uint8).repeat(1, 4, 1)
    blocks[:, :, -1] = 0x88  # A block of zeros does not count,
    blocks[:, 3] = 0  # and a row of them still gets a scale.
    packed = Mxfp4Weight(blocks.flatten(-2), exponents)
    converted = packed.in_fp8()
    assert converted.values.float().abs().max() == 192
    assert torch.equal(converted.dense(torch.float32), packed.dense(torch.float32))
