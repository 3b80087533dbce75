"""Mixtures of experts, through vLLM, against transformers."""

import pytest

from hpu_attn.errors import InputError
from tests.engines import GRAPHS_ON_DEMAND, check_greedy, check_prompt_logprobs, vllm_metric
from tests.mixtures import MIXTURES, save_mixture
from tests.models import random_prompts

PROMPTS = random_prompts([3, 30, 1, 22], shared=16)


def check_mixture(engine, model, flags=(), **arguments):
    """With prefix caching, chunked prefill and preemption."""
    limits = {"max_model_len": 64, "max_num_batched_tokens": 24, "num_gpu_blocks_override": 12}
    with engine(model, flags, **limits, **arguments) as running:
        check_greedy(running, model, PROMPTS, 14)
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert vllm_metric(running, "vllm:prefix_cache_hits") > 0
        check_prompt_logprobs(running, model, PROMPTS[1])


@pytest.mark.parametrize("family", MIXTURES)
def test_mixtures_match_transformers(engine, tmp_path, family):
    check_mixture(engine, save_mixture(tmp_path, family))


def test_graphs_with_padding_tokens_match_transformers(engine, tmp_path):
    few = {"HPU_ATTN_DECODE_GRAPHS": "2", "HPU_ATTN_PROMPT_GRAPHS": "1"}
    model = save_mixture(tmp_path, "Qwen2-MoE", num_hidden_layers=1)
    check_mixture(engine, model, GRAPHS_ON_DEMAND | few)


# A bias, like a shared expert, must count once in the sum over the ranks.
@pytest.mark.parametrize(("family", "whole_experts"), [("gpt-oss", False), ("GLM-4.5", True)])
def test_two_ranks_match_transformers(engine, tmp_path, family, whole_experts):
    model = save_mixture(tmp_path, family)
    check_mixture(engine, model, tensor_parallel_size=2, enable_expert_parallel=whole_experts)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"enable_return_routed_experts": True}, "--enable-return-routed-experts"),
        ({}, {"expert_placement_strategy": "round_robin"}, "placement-strategy round_robin"),
        ({}, {"moe_backend": "triton"}, "--moe-backend triton"),
        ({}, {"enable_eplb": True, "enable_expert_parallel": True}, "(?i)eplb|load balancing"),
        ({"swiglu_limit": 5.0}, {}, r"swiglu_limit=5\.0"),
    ],
)
def test_a_missing_option_is_refused(engine, tmp_path, changes, arguments, message):
    model = save_mixture(tmp_path, "gpt-oss", **changes)
    with pytest.raises(ValueError, match=message), engine(model, **arguments):
        pass


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("phimoe", {}, "^PhiMoE.*routing by phimoe_routing_function"),
        ("glm4_moe", MIXTURES["GLM-4.5"][1] | {"n_group": 5}, "^Glm4Moe.*5 groups of 12 experts"),
    ],
    ids=["own routing", "uneven groups"],
)
def test_a_missing_kind_of_experts_is_refused(engine, tiny_model, kind, changes, message):
    with pytest.raises(InputError, match=f"(?i){message}"), engine(tiny_model(kind, **changes)):
        pass
