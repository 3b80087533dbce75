"""int4 and MXFP4 weights on the runtime's operators."""

import pytest
import torch
from habana_frameworks import machine

from hpu_attn.config.errors import InputError
from hpu_attn.ops.experts import mix
from hpu_attn.ops.int4 import int4_linear
from tests.device.on_double.checks import check_operators
from tests.device.on_double.engines import check_logprobs, engine_on_double
from tests.engines import counters
from tests.four_bit import EXPERTS, Int4, check_bfloat16, save_int4, save_mxfp4
from tests.mixtures import save_mixture
from tests.models import random_prompts
from tests.ops import test_four_bit as on_cpu

WARM = {"HPU_ATTN_DECODE_GRAPHS": "1", "HPU_ATTN_PROMPT_GRAPHS": "1", "VLLM_FULL_WARMUP": "true"}
ON_DEMAND = {"VLLM_SKIP_WARMUP": "true"}
FLAGS = (WARM if machine.lazy else ON_DEMAND) | {"VLLM_CONTIGUOUS_PA": "false"}
MEMORY = {"kv_cache_memory_bytes": 2**18}
PROMPTS = random_prompts([30])


def test_gpt_oss_runs_on_the_operator_for_mxfp4(tmp_path):
    twins = save_mxfp4(tmp_path)
    with engine_on_double(twins.stored, FLAGS, dtype="bfloat16", **MEMORY) as (engine, _):
        before = machine.calls.copy()
        check_bfloat16(engine, twins.dequantized, PROMPTS[0])
    # Two layers run in six passes, and without a warm-up also to capture each graph.
    calls = (machine.calls - before)["mxfp4_mixture_of_experts"]
    assert calls == 12 if machine.lazy else calls > 12
    assert not machine.eager_nodes


if machine.lazy:
    test_linears = on_cpu.test_an_int4_linear_matches_float64
    test_experts = on_cpu.test_the_ranks_experts_add_up_to_those_of_float64
    test_isolation = on_cpu.test_a_token_that_is_not_finite_gets_nan_and_changes_no_other

    def test_int4_graphs_match_transformers(tmp_path):
        """A decode gathers its experts, and the prompt widens them all."""
        plain = save_mixture(tmp_path / "plain", "Qwen3-MoE", **EXPERTS | {"num_experts": 12})
        twins = save_int4(plain, tmp_path, Int4("awq"))
        with engine_on_double(twins.stored, FLAGS, dtype="float32", **MEMORY) as (engine, _):
            before = machine.calls.copy()
            check_logprobs(engine, twins.dequantized, PROMPTS)
            served = machine.calls - before
            assert not counters(engine)["late_compilations"]
        assert served["convert_from_uint4"] > served["mixture_of_experts"] > 0

    @pytest.mark.parametrize(("tokens", "experts"), [(1, 2), (3, 6), (8, 16), (40, 16)])
    def test_a_pass_widens_no_more_experts_than_it_has_choices(tokens, experts):
        before = machine.calls["widened_int4"]
        mix(on_cpu.Layer("int4").products(), *on_cpu.routed(tokens))
        assert machine.calls["widened_int4"] - before == experts * 3 * on_cpu.HIDDEN * on_cpu.INNER

    @on_cpu.each_kind
    @pytest.mark.parametrize("tokens", [1, 13])
    def test_every_operator_runs_on_a_card(kind, tokens):
        def build(device):
            where = device.torch_device
            products = on_cpu.Layer(kind, device=where).products()
            inputs, ids, weights = (tensor.to(where) for tensor in on_cpu.routed(tokens))
            weight, _ = on_cpu.random_int4(3, on_cpu.HIDDEN, dtype=torch.bfloat16, device=where)
            return lambda: int4_linear(mix(products, inputs, ids, weights), weight, 3)

        check_operators(build)

    def test_gpt_oss_in_fp8_gathers_for_a_decode_and_calls_the_operator_for_a_prompt(tmp_path):
        twins = save_mxfp4(tmp_path, num_local_experts=32)
        options = MEMORY | {"dtype": "bfloat16", "quantization": "fp8"}
        with engine_on_double(twins.stored, FLAGS, **options) as (engine, _):
            before = machine.calls.copy()
            # FP8 has four bits fewer than bfloat16.
            check_bfloat16(engine, twins.dequantized, PROMPTS[0], allowed_ratio=2**4)
        assert (machine.calls - before)["fp8_mixture_of_experts"] == 2

    def test_gpt_oss_is_refused_in_float32(tmp_path):
        with (
            pytest.raises(InputError, match="mxfp4 experts only in bfloat16"),
            engine_on_double(save_mxfp4(tmp_path).stored, dtype="float32", **MEMORY),
        ):
            pass
