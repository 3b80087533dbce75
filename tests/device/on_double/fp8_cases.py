"""FP8 weights on the runtime's operators, within the range of a Gaudi 2."""

from unittest.mock import patch

import pytest
import torch
from habana_frameworks import machine

from hpu_attn.engine.sampling import Variant, sampler
from hpu_attn.ops.experts import mix
from hpu_attn.vllm_plugin.layers.fp8_scheme import Scheme
from tests.device.on_double.checks import check_operators, run_on_fake_hpu
from tests.device.on_double.engines import engine_on_double
from tests.device.on_double.expert_cases import FLAGS, OPTIONS
from tests.doubles.stand_in import DEVICE
from tests.engines import counters
from tests.fp8_oracle import CT, QWEN3_MOE, Checkpoint, Format
from tests.models import random_prompts
from tests.ops import test_fp8 as on_cpu
from tests.ops import test_fp8_experts as experts_on_cpu

STATIC = Format("fp8", "tensor", "static", kv=True)

test_linear = on_cpu.test_a_linear_layer_matches_float64_and_a_static_scale_saturates
test_isolation = on_cpu.test_one_token_changes_no_other
test_experts = experts_on_cpu.test_the_ranks_results_add_up_to_those_of_float64
test_isolation_of_gathered_experts = experts_on_cpu.test_one_of_a_few_tokens_changes_no_other


@pytest.mark.parametrize("check", [check_operators, run_on_fake_hpu])
@pytest.mark.parametrize("mode", on_cpu.MODES)
def test_the_products_stay_on_the_card(check, mode):
    def build(device):
        x = torch.empty(4, 20, dtype=torch.bfloat16, device=device.torch_device)
        linear = on_cpu.layer_for(mode, x.dtype, x.device)[0]
        experts = on_cpu.experts_for(mode, x.dtype, x.device)
        return lambda: linear(experts(x))

    check(build)


@pytest.mark.parametrize("check", [check_operators, run_on_fake_hpu])
@pytest.mark.parametrize("layout", experts_on_cpu.LAYOUTS)
def test_gathered_experts_stay_on_the_card(check, layout):
    def build(device):
        where = device.torch_device
        products = experts_on_cpu.Layer(layout, where).rank()
        inputs = torch.empty(4, 20, dtype=torch.bfloat16, device=where)
        ids = torch.empty(4, 2, dtype=torch.int64, device=where)
        weights = inputs.new_empty(4, 2)
        return lambda: mix(products, inputs, ids, weights)

    check(build)


@pytest.mark.parametrize("layout", experts_on_cpu.LAYOUTS)
def test_a_graph_of_gathered_experts_follows_each_steps_choices(layout):
    products = experts_on_cpu.Layer(layout).rank(first=23)
    static = experts_on_cpu.random_step(3)
    result = torch.empty_like(static[0])
    replay = DEVICE.graphs.capture(lambda: result.copy_(mix(products, *static)))
    before = machine.calls.copy()
    for shift in range(3):
        inputs, ids, weights = experts_on_cpu.random_step(3)
        for buffer, tensor in zip(static, (inputs, (ids + 9 * shift) % 48, weights), strict=True):
            buffer.copy_(tensor)
        replay()
        DEVICE.runtime.synchronize()
        torch.testing.assert_close(result, mix(products, *static))
    served = machine.calls - before
    assert served["fp8_mixture_of_experts"] == served["mixture_of_experts"] == 0
    assert not machine.eager_nodes


def check_graphs(checkpoint):
    with (
        patch.object(sampler, "graph_variants", lambda config: (Variant(logprobs=True),)),
        engine_on_double(checkpoint.folder, FLAGS, **OPTIONS, **checkpoint.arguments) as (
            engine,
            _,
        ),
    ):
        warm = machine.calls.copy()
        checkpoint.check(engine, random_prompts([1, 9, 24], shared=9))
        served = machine.calls - warm
        assert served["capture"] == served["compile"] == counters(engine)["late_compilations"] == 0
    assert not machine.eager_nodes
    return served


def test_an_engines_decodes_gather_their_experts_and_match_transformers(tmp_path):
    checkpoint = Checkpoint(tmp_path, STATIC, maximum=240, **QWEN3_MOE | {"num_experts": 64})
    flags = {"VLLM_SKIP_WARMUP": "true"}
    with engine_on_double(checkpoint.folder, flags, **OPTIONS, **checkpoint.arguments) as (
        engine,
        _,
    ):
        before = machine.calls.copy()
        checkpoint.check(engine, random_prompts([24]), count=4)
        served = machine.calls - before
    # In each layer attention's linears take two products, and gathered experts two more.
    assert served["fp8_gemm"] > 2 * served["fp8_mixture_of_experts"] > 0
    assert not machine.eager_nodes


if machine.lazy:

    @pytest.mark.parametrize("form", [STATIC, Format(CT, "block")], ids=["static", "dynamic"])
    def test_graphs_match_transformers_and_nothing_is_captured_late(tmp_path, monkeypatch, form):
        # Blocks are then rounded again in several parts, as those of a real model are.
        monkeypatch.setattr("hpu_attn.vllm_plugin.layers.fp8_scheme._NUMBERS_AT_ONCE", 3000)
        with patch.object(Scheme, "served", autospec=True, side_effect=Scheme.served) as finishing:
            served = check_graphs(Checkpoint(tmp_path, form, maximum=240, **QWEN3_MOE))
        # To a Gaudi 2 anything larger is Inf or NaN, which even a copy might not keep.
        assert max(call.args[1].float().abs().max() for call in finishing.call_args_list) == 224
        assert served["fp8_gemm"] == 2 * served["fp8_mixture_of_experts"] > 0

else:

    def test_layers_with_scales_of_their_own_share_one_graph(tmp_path):
        checkpoint = Checkpoint(tmp_path, STATIC, maximum=240, num_hidden_layers=4, **QWEN3_MOE)
        flags, arguments = {"VLLM_SKIP_WARMUP": "true"}, OPTIONS | checkpoint.arguments
        with engine_on_double(checkpoint.folder, flags, **arguments) as (engine, _):
            before = machine.calls.copy()
            checkpoint.check(engine, random_prompts([9]), count=1)
            served = machine.calls - before
        # The embedding, the first layer, the other three, the norm; and three for sampling.
        assert served["compile"] == 4 + 3
        assert served["fp8_gemm"] == 2 * served["fp8_mixture_of_experts"] > 0
        assert not machine.eager_nodes
