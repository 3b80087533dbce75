"""Routing and the experts' products, against float64 loops. They run on the double too."""

from itertools import pairwise

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from hpu_attn.ops import experts
from hpu_attn.ops.experts import mix, unquantized_products
from hpu_attn.ops.routing import Routing

TOKENS, EXPERTS, HIDDEN, INNER = 13, 12, 16, 10
CORRECTION = torch.linspace(-0.4, 0.4, EXPERTS).roll(5)
ROUTINGS = {
    "renormalized": Routing(2),
    "plain": Routing(3, renormalize=False),
    "sigmoid": Routing(1, sigmoid=True, renormalize=False),
    "groups": Routing(4, renormalize=False, scale=1.5, groups=4, kept_groups=2),
    "corrected": Routing(3, sigmoid=True, correction=CORRECTION),
    "corrected groups": Routing(4, True, True, 2.5, 4, 2, CORRECTION - 1),  # No merit is positive.
}
both_kinds = pytest.mark.parametrize("biased", [False, True], ids=["swiglu", "gpt-oss"])


class Layer:
    """Random weights, large enough to reach the limits of gpt-oss's activation."""

    def __init__(self, biased, dtype=torch.float32, device="cpu"):
        torch.manual_seed(0)
        shapes = [(2 * INNER, HIDDEN), (HIDDEN, INNER), (2 * INNER,), (HIDDEN,)]
        self.weights = [torch.randn(EXPERTS, *shape).to(device, dtype) for shape in shapes]
        self.x, self.logits = (torch.randn(TOKENS, n).to(device, dtype) for n in (HIDDEN, EXPERTS))
        self.biased = biased

    def products(self, first=0, end=EXPERTS):
        gate_up, down, *biases = (weight[first:end] for weight in self.weights)
        return unquantized_products(gate_up, down, first, tuple(biases) if self.biased else None)

    def expert(self, number, x):
        gate_up, down, before, after = (weight[number].double() for weight in self.weights)
        if not self.biased:
            gate, up = (gate_up @ x).view(2, INNER)
            return down @ (gate / (1 + (-gate).exp()) * up)
        gate, up = (gate_up @ x + before).view(INNER, 2).T
        gate, up = gate.clip(None, 7), up.clip(-7, 7)
        return down @ (gate / (1 + (-1.702 * gate).exp()) * (up + 1)) + after

    def expected(self, ids, weights, weigh_input):
        total = torch.zeros(TOKENS, HIDDEN, dtype=torch.float64)
        for token, x in enumerate(self.x.double()):
            for number, weight in zip(ids[token].tolist(), weights[token].tolist(), strict=True):
                before, after = (weight, 1) if weigh_input else (1, weight)
                total[token] += after * self.expert(number, before * x)
        return total


def chosen_by_hand(routing, logits):
    """One token's experts, each with its weight."""
    scores = logits.double().sigmoid() if routing.sigmoid else logits.double().softmax(0)
    corrected = routing.correction is not None
    merit = (scores + routing.correction if corrected else scores).tolist().__getitem__
    groups = torch.arange(EXPERTS).view(routing.groups, -1).tolist()
    groups.sort(key=lambda group: sum(sorted(map(merit, group))[-2 if corrected else -1 :]))
    allowed = [number for group in groups[-routing.kept_groups :] for number in group]
    chosen = sorted(allowed, key=merit)[-routing.top_k :]
    total = scores[chosen].sum().item() if routing.renormalize else 1
    return {number: scores[number].item() / total * routing.scale for number in chosen}


@pytest.mark.parametrize("name", ROUTINGS)
def test_routing_matches_a_loop_over_the_tokens(name):
    logits = torch.randn(100, EXPERTS, generator=torch.Generator().manual_seed(0))
    for row, ids, weights in zip(logits, *ROUTINGS[name].choose(logits), strict=True):
        ours = dict(zip(ids.tolist(), weights.tolist(), strict=True))
        assert ours == pytest.approx(chosen_by_hand(ROUTINGS[name], row), rel=1e-5)


def test_sigmoids_that_round_to_one_or_zero_do_not_tie():
    logits = torch.tensor([[30.0, 50, 40], [-300, -400, -200]])
    ids, weights = Routing(1, sigmoid=True).choose(logits)
    assert (ids.tolist(), weights.tolist()) == ([[1], [2]], [[1], [0]])


@both_kinds
@pytest.mark.parametrize("weigh_input", [False, True])
@pytest.mark.parametrize("bounds", [(0, 12), (0, 5, 6, 12)], ids=["one rank", "three ranks"])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
def test_the_ranks_results_add_up_to_those_of_float64(biased, weigh_input, bounds, dtype, error):
    layer = Layer(biased, dtype)
    choice = Routing(3).choose(layer.logits)
    parts = [mix(layer.products(*ends), layer.x, *choice, weigh_input) for ends in pairwise(bounds)]
    expected = layer.expected(*choice, weigh_input)
    assert parts[0].dtype == dtype
    assert (sum(parts) - expected).norm() < error * expected.norm()


@both_kinds
@pytest.mark.parametrize("weigh_input", [False, True])
@pytest.mark.parametrize("where", ["x", "logits"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_gets_nan_and_changes_no_other(biased, weigh_input, where, bad):
    layer, routing = Layer(biased), ROUTINGS["groups"]
    expected = layer.expected(*routing.choose(layer.logits), weigh_input)[1:]
    getattr(layer, where)[0, 3] = bad
    result = mix(layer.products(), layer.x, *routing.choose(layer.logits), weigh_input)
    assert result[0].isnan().all()
    assert (result[1:] - expected).norm() < 1e-6 * expected.norm()


def test_a_graph_of_the_cpu_multiplies_only_by_the_experts_chosen_at_its_replay(monkeypatch):
    layer, rows, linear = Layer(biased=False), [], experts.linear
    products, weights = layer.products(), torch.rand(TOKENS, 2)
    ids = torch.tensor([[0, 1]] * TOKENS)
    graph = make_fx(lambda: mix(products, layer.x, ids, weights))()
    monkeypatch.setattr(experts, "linear", lambda x, w: rows.append(len(x)) or linear(x, w))
    ids.copy_(torch.tensor([[7, 2]] * 4 + [[9, 7]] * (TOKENS - 4)))
    torch.testing.assert_close(
        graph(), layer.expected(ids, weights, False).float(), atol=1e-3, rtol=0
    )
    assert rows == [4, 4, TOKENS, TOKENS, TOKENS - 4, TOKENS - 4]
