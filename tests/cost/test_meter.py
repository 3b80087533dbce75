"""The meter, on programs that can be counted by hand and on vllm-gaudi's decode."""

import pytest
import torch

from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.cost.known_shapes import KnownShapes
from hpu_attn.cost.meter import Meter, measure
from hpu_attn.device.registry import device_for
from hpu_attn.ops.experts import unquantized_products
from hpu_attn.tools.bench.counts import flat_pa_cost
from tests.peers import model

A, B, ROWS = torch.ones(4, 8), torch.ones(8, 2), torch.tensor([1, 2])


@pytest.mark.parametrize(
    ("program", "floats", "operators"),
    [
        pytest.param(lambda: A.T[1:].unsqueeze(0).to(torch.float32), 0, 0, id="views"),
        pytest.param(lambda: A.T.reshape(-1), 32 + 32, 1, id="a reshape that copies"),
        pytest.param(lambda: A + A[0].expand(4, 8), 32 + 8 + 32, 1, id="broadcast"),
        pytest.param(lambda: A.index_select(0, ROWS), 4 + 16 + 16, 1, id="gather"),
        pytest.param(lambda: A.index_copy_(0, ROWS, B.T), 4 + 16 + 16, 1, id="row write"),
        pytest.param(lambda: A.new_empty(4, 8).copy_(A), 32 + 32, 1, id="copy"),
        pytest.param(lambda: A.new_zeros(3), 3, 1, id="fill"),
        pytest.param(lambda: A.mul_(1), 32 + 32, 1, id="in place"),
        pytest.param(lambda: A.expand(3, 4, 8) @ B, 32 + 16 + 24, 1, id="product"),
        pytest.param(lambda: torch.square(A), 32 + 32, 1, id="made of another"),
    ],
)
def test_bytes_and_operators_are_counted_by_the_rules(program, floats, operators):
    cost = measure(program)
    assert (cost.bytes_moved, cost.operators) == (4 * floats, operators)


def test_an_operator_that_the_runtime_lacks_is_not_counted_as_one():
    with pytest.raises(ValueError, match=r"no operator of Habana's for aten\.logsumexp"):
        measure(lambda: A.logsumexp(0))


@pytest.mark.parametrize(("causal", "share"), [(False, 1), (True, 0.5)])
def test_multiplications_are_those_of_the_products(causal, share):
    assert measure(lambda: A @ B * 2).multiplications == 4 * 8 * 2
    query, keys = (torch.empty(1, 2, group, 10, 16, device="meta") for group in (4, 1))
    options = None, 0.0, 1.0, causal, False, "none", None, "right"
    cost = measure(lambda: device_for("meta").ops.hpu.sdpa_recomp_fwd(query, keys, keys, *options))
    assert cost.multiplications == 2 * 8 * 10 * 10 * 16 * share


def test_the_peak_is_what_is_alive_at_once():
    huge = torch.empty(2**40, dtype=torch.bfloat16, device="meta")
    cost = measure(lambda: (huge * 2).float().exp_().sum() + huge[:4])
    assert (cost.peak_bytes, cost.largest_tensor) == (6 * 2**40, 4 * 2**40)


@pytest.mark.parametrize(
    ("shape", "figures", "operators"),
    [(DecodeShape(64, 1024, 0), [1.26, 1.53], 21), (DecodeShape(64, 0, 1024), [3.26, 3.53], 23)],
)
def test_the_peers_decode_has_its_known_counts(shape, figures, operators):
    for name, kv_heads, figure in zip(
        ("llama3-8b", "llama3-70b-tp8"), (8, 1), figures, strict=True
    ):
        cost = flat_pa_cost(model.flat_pa, shape, name)
        assert round(cost.bytes_moved / (1024 * 128 * kv_heads * 128 * 4), 2) == figure
        assert cost.operators == operators


def test_bytes_are_told_apart_by_the_tensor_that_they_belong_to():
    meter = Meter()
    meter.name("table", [A])
    cost = meter.measure(lambda: A.index_copy_(0, ROWS, A[1:].index_select(0, ROWS) * 2) @ B)
    assert cost.bytes_by_kind == {"table": 4 * (16 + 16 + 32)}


@pytest.mark.parametrize(
    ("tokens", "real", "chosen"),
    [(1, 1, 4 / 4), (2, 2, 4 * 7 / 16), (64, 1, 4 * 7 / 16), (64, 64, 4)],
)
def test_only_the_experts_that_tokens_choose_are_read(tokens, real, chosen):
    """This rank has 4 of 8 experts, and a token chooses 2. All padding chooses alike."""
    gate_up, down = torch.empty(4, 32, 8, device="meta"), torch.empty(4, 8, 16, device="meta")
    x, ids = gate_up.new_empty(tokens, 8), gate_up.new_empty(tokens, 2, dtype=torch.int64)
    meter, products = Meter(experts=8), unquantized_products(gate_up, down, 0)
    meter.name("weights", [gate_up, down])
    meter.real_tokens = real
    cost = meter.measure(lambda: products(x, ids, x[:, :2]))
    assert cost.bytes_by_kind["weights"] == chosen * 3 * 128 * 4
    assert cost.multiplications == tokens * 3 * 128


def test_known_shapes_are_those_that_torch_works_out():
    def results():
        for dtype in (torch.bfloat16, torch.int32):
            x = torch.empty(4, 8, dtype=dtype, device="meta")
            for y in (x + 1, x + 1.0, x.T + 1, x.sum(0), x.sum(1), x.float(), x.mul_(2), x[1:]):
                yield y.shape, y.stride(), y.dtype, y.untyped_storage() is x.untyped_storage()

    expected = [*results()]
    with KnownShapes():
        assert [*results()] == [*results()] == expected
