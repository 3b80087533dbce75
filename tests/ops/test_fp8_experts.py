"""FP8 experts against a float64 loop. On the double, few tokens gather them and more do not."""

from itertools import pairwise

import pytest
import torch

from hpu_attn.cost.expert_gathering import most_gathered_tokens
from hpu_attn.cost.meter import measure
from hpu_attn.ops.experts import mix
from hpu_attn.ops.fp8 import Fp8Weight
from hpu_attn.ops.fp8_experts import Fp8Experts
from tests.ops.test_fp8 import FP8, MAXIMUM, weight_for

EXPERTS = 48
TOP_K = 2
HIDDEN = 20
INNER = 16
INPUT_SCALE = 1 / 128  # Some inputs saturate.
LAYOUTS = ["static", "dynamic", "blocks", "unquantized inputs"]
# Under expert parallelism a rank holds some of the experts, and otherwise a part of each.
RANKS = {
    "one rank": ([0, EXPERTS], [0, INNER]),
    "expert-parallel": ([0, 23, EXPERTS], [0, INNER]),
    "tensor-parallel": ([0, EXPERTS], [0, 8, INNER]),
}


class Layer:
    def __init__(self, layout, device="cpu"):
        torch.manual_seed(0)
        self.layout = layout
        self.gate_up = weight_for(layout, EXPERTS, 2 * INNER, HIDDEN, device=device)
        self.down = weight_for(layout, EXPERTS, HIDDEN, INNER, device=device)
        self.inner_scales = (0.01 + torch.rand(EXPERTS) / 10).to(device)
        self.input_scale = torch.full((), INPUT_SCALE, device=device)
        self.maximum = MAXIMUM if layout in ("static", "dynamic") else None

    def rank(self, first=0, end=EXPERTS, start=0, stop=INNER):
        """The experts from `first` to `end`, with the inner channels from `start` to `stop`."""
        held = slice(first, end)
        gate_up = self.gate_up
        down = self.down
        if stop - start < INNER:
            rows = [*range(start, stop), *range(INNER + start, INNER + stop)]
            gate_up = gate_up._replace(values=gate_up.values[:, rows], scale=gate_up.scale[:, rows])
            down = down._replace(values=down.values[..., start:stop])
            if down.block_width:
                down = down._replace(scale=down.scale[..., start // 8 : stop // 8])
        is_static = self.layout == "static"
        return Fp8Experts(
            Fp8Weight(gate_up.values[held], gate_up.scale[held], gate_up.block_width),
            Fp8Weight(down.values[held], down.scale[held], down.block_width),
            self.input_scale if is_static else None,
            self.inner_scales[held] if is_static else None,
            self.maximum,
            first,
        ).products()

    def expert(self, number, token, channels):
        """Each tensor rank rounds its own inner channels."""
        gate, up = (dense(self.gate_up)[number] @ self.rounded(token, INPUT_SCALE)).chunk(2)
        inner = gate / (1 + (-gate).exp()) * up
        parts = [self.rounded(inner[a:b], self.inner_scales[number]) for a, b in pairwise(channels)]
        return dense(self.down)[number] @ torch.cat(parts)

    def rounded(self, numbers, static_scale):
        if self.maximum is None:
            return numbers
        scale = static_scale if self.layout == "static" else numbers.abs().max() / MAXIMUM
        return (numbers / scale).clamp(-MAXIMUM, MAXIMUM).to(FP8).double() * scale


def dense(weight):
    columns = torch.arange(weight.values.shape[-1])
    scale = weight.scale[..., columns // 8] if weight.block_width else weight.scale[..., None]
    return weight.values.double() * scale


def random_step(tokens):
    """Two tokens choose one expert, and the first and the last expert of each rank are chosen."""
    ids = torch.rand(tokens, EXPERTS).argsort()[:, :TOP_K]
    ids[:2] = torch.tensor([[0, 23], [22, 23]])[:tokens]
    ids[2:3] = torch.tensor([EXPERTS - 1, 5])
    return torch.randn(tokens, HIDDEN), ids, torch.rand(tokens, TOP_K)


@pytest.mark.parametrize("weigh_input", [False, True])
@pytest.mark.parametrize("tokens", [1, 2, 6, 7])
@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_ranks_results_add_up_to_those_of_float64(layout, ranks, tokens, weigh_input):
    layer = Layer(layout)
    inputs, ids, weights = random_step(tokens)
    experts, channels = RANKS[ranks]
    total = sum(
        mix(layer.rank(first, end, start, stop), inputs, ids, weights, weigh_input)
        for first, end in pairwise(experts)
        for start, stop in pairwise(channels)
    )
    expected = torch.zeros(tokens, HIDDEN, dtype=torch.float64)
    for row, token in enumerate(inputs.double()):
        for number, weight in zip(ids[row].tolist(), weights[row].tolist(), strict=True):
            if weigh_input:
                expected[row] += layer.expert(number, weight * token, channels)
            else:
                expected[row] += weight * layer.expert(number, token, channels)
    torch.testing.assert_close(total.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("other", [torch.nan, torch.inf, 1e6, 0])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_of_a_few_tokens_changes_no_other(layout, other):
    products = Layer(layout).rank()
    inputs, ids, weights = random_step(4)
    changed = inputs.index_fill(0, torch.tensor(0), other)
    result = mix(products, changed, ids, weights)
    assert torch.equal(result[1:], mix(products, inputs, ids, weights)[1:])


@pytest.mark.parametrize(
    ("top_k", "held", "expected"), [(8, 128, 4), (8, 127, 3), (8, 32, 1), (2, 7, 0), (1, 16, 4)]
)
def test_a_pass_gathers_at_most_a_quarter_of_its_ranks_experts(top_k, held, expected):
    assert most_gathered_tokens(top_k, held) == expected


def cost_at_qwen3_30b(tokens, maximum):
    """Also gives the bytes of one of its 128 experts."""

    def weight(rows, columns):
        values = torch.empty(128, rows, columns, dtype=FP8, device="meta")
        return Fp8Weight(values, torch.empty(128, rows, device="meta"))

    products = Fp8Experts(weight(1536, 2048), weight(2048, 768), None, None, maximum, 0).products()
    inputs = torch.empty(tokens, 2048, dtype=torch.bfloat16, device="meta")
    ids = torch.empty(tokens, 8, dtype=torch.int64, device="meta")
    weights = inputs.new_empty(tokens, 8)
    return measure(lambda: products(inputs, ids, weights)), 3 * 768 * 2048


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_gathered_expert_stays_in_fp8_and_moves_three_times_its_bytes(tokens):
    cost, one_expert = cost_at_qwen3_30b(tokens, MAXIMUM)
    assert cost.by_operator["mixture_of_experts"] == 0
    assert cost.by_operator["fp8_gemm_v2"] == 2
    assert cost.multiplications == 8 * tokens * one_expert
    assert cost.bytes_moved == pytest.approx(3 * 8 * tokens * one_expert, rel=0.02)


def test_more_than_a_quarter_of_the_experts_take_habanas_operator():
    cost, _ = cost_at_qwen3_30b(5, MAXIMUM)
    assert cost.by_operator["mixture_of_experts"] == 1
    assert cost.by_operator["index_select"] == 0


def test_with_unquantized_inputs_only_the_gathered_experts_are_widened():
    gathered, _ = cost_at_qwen3_30b(4, None)
    stock, _ = cost_at_qwen3_30b(5, None)
    assert gathered.bytes_moved < stock.bytes_moved / 3
