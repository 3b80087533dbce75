"""Mixtures of experts on the runtime's operator, and those with biases on plain products."""

from contextlib import nullcontext

import pytest
import torch
from habana_frameworks import machine

from hpu_attn.config.errors import InputError
from hpu_attn.cost.meter import measure
from hpu_attn.ops import biased_experts
from hpu_attn.ops.experts import mix
from tests.device.on_double.checks import check_operators, run_on_fake_hpu
from tests.device.on_double.engines import engine_on_double, greedy_sampler_only
from tests.engines import check_greedy, check_prompt_logprobs, counters
from tests.mixtures import PROMPTS, check_under_pressure, few_blocks, save_mixture
from tests.models import random_prompts
from tests.ops import test_experts as on_cpu

FLAGS = {
    "HPU_ATTN_DECODE_GRAPHS": "1",
    "HPU_ATTN_PROMPT_GRAPHS": "1",
    "VLLM_CONTIGUOUS_PA": "false",
    "VLLM_FULL_WARMUP": "true",
}
OPTIONS = {"dtype": "float32", "kv_cache_memory_bytes": 2**18}
FAMILIES = ["DeepSeek V3", "gpt-oss", "Llama 4"] if machine.lazy else ["Qwen3-MoE"]

test_products = on_cpu.test_the_ranks_results_add_up_to_those_of_float64
test_isolation = on_cpu.test_a_token_that_is_not_finite_gets_nan_and_changes_no_other


@pytest.fixture(params=["gathered", "in tiles"])
def form(request, monkeypatch):
    """Each form of the experts with biases, whatever the number of tokens."""
    if request.param == "gathered":
        monkeypatch.setattr(biased_experts, "most_gathered_biased_tokens", lambda *_: 2**31)
    else:
        monkeypatch.setattr(biased_experts, "_EXPERTS_AT_ONCE", 5)
        monkeypatch.setattr(biased_experts, "_TOKENS_AT_ONCE", 4)


def test_each_form_of_experts_with_biases_is_right_and_isolates_its_tokens(form):
    test_products(True, False, (0, 1, 12), torch.float32, 1e-6)
    test_isolation(True, False, "x", torch.nan)


@pytest.mark.parametrize(("tokens", "experts_read"), [(1, 3 * 4), (16, 128)])
def test_one_token_gathers_its_experts_with_biases_and_16_read_them_all(tokens, experts_read):
    """At gpt-oss's sizes. A gathered expert is read, written and read again."""
    x, weights, gate_up, down, *biases = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for shape in [
            (tokens, 2880),
            (tokens, 4),
            (128, 5760, 2880),
            (128, 2880, 2880),
            (128, 5760),
            (128, 2880),
        ]
    )
    products = biased_experts.BiasedExperts(gate_up, down, 0, biases)
    cost = measure(lambda: products(x, weights.long(), weights))
    one_expert = gate_up[0].nbytes + down[0].nbytes
    assert cost.bytes_moved == pytest.approx(experts_read * one_expert, rel=0.15)


@pytest.mark.parametrize("check", [check_operators, run_on_fake_hpu])
@pytest.mark.parametrize("special", [False, True])
def test_routing_and_products_stay_on_the_card(check, special, form):
    def build(device):
        layer = on_cpu.Layer(special, torch.bfloat16, device.torch_device)
        correction = layer.logits[0].float() if special else None
        routing, products = on_cpu.Routing(2, special, True, 2, 4, 2, correction), layer.products()
        return lambda: mix(products, layer.x, *routing.choose(layer.logits), special)

    check(build)


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_give_the_tokens_of_transformers_and_nothing_compiles_late(tmp_path, family):
    model, options = save_mixture(tmp_path, family), OPTIONS | {"disable_log_stats": False}
    options["num_gpu_blocks_override"] = few_blocks(model)
    samplers = nullcontext() if machine.lazy else greedy_sampler_only()
    with samplers, engine_on_double(model, FLAGS, **options) as (engine, _):
        warm = machine.calls.copy()
        check_under_pressure(engine, model)
        if machine.lazy:
            check_prompt_logprobs(engine, model, PROMPTS[1])
        served = machine.calls - warm
        assert served["capture"] == served["compile"] == counters(engine)["late_compilations"] == 0
    assert (served["mixture_of_experts"] > 0) == (family != "gpt-oss")
    assert not machine.eager_nodes


if machine.lazy:

    def test_the_first_gaudi_is_refused(tmp_path, monkeypatch):
        monkeypatch.setattr(machine, "generation", 1)
        with (
            pytest.raises(InputError, match=r"^MixtralForCausalLM .*a first Gaudi"),
            engine_on_double(save_mixture(tmp_path, "Mixtral"), **OPTIONS),
        ):
            pass

else:

    def test_layers_of_experts_share_one_graph(tmp_path):
        model = save_mixture(tmp_path, "GLM-4.5", num_hidden_layers=4)
        with engine_on_double(model, {"VLLM_SKIP_WARMUP": "true"}, **OPTIONS) as (engine, _):
            before = machine.calls.copy()
            check_greedy(engine, model, random_prompts([9]), count=1)
            compiled = machine.calls.copy()
            check_greedy(engine, model, random_prompts([9], seed=1), count=1)
        # The embedding, the dense first layer, the other three, the norm; and three for sampling.
        assert (machine.calls - before)["compile"] == 4 + 3
        assert (machine.calls - compiled)["mixture_of_experts"] == 3
        assert not machine.eager_nodes
