"""Mixtures of experts, through vLLM, against transformers."""

import pytest
import torch

from hpu_attn.config.errors import InputError
from tests.engines import GRAPHS_ON_DEMAND, check_prompt_logprobs
from tests.mixtures import MIXTURES, PROMPTS, check_under_pressure, few_blocks, save_mixture

UNVERIFIED = {"HPU_ATTN_ALLOW_UNVERIFIED_MODEL": "true"}  # Or the family is refused first.
_BALANCED = {"enable_eplb": True, "enable_expert_parallel": True, "tensor_parallel_size": 2}


def check_mixture(engine, model, flags=(), **arguments):
    limits = {"max_model_len": 64, "num_gpu_blocks_override": few_blocks(model)}
    with engine(model, flags, **limits, **arguments) as running:
        check_under_pressure(running, model)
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
        ({}, _BALANCED, "(?i)eplb|expert parallelism load balancing"),
        ({}, {"model_impl": "transformers"}, "experts in transformers' code"),
        ({"swiglu_limit": 5.0}, {}, r"swiglu_limit=5\.0"),
    ],
)
def test_a_missing_option_is_refused(engine, tmp_path, changes, arguments, message):
    model = save_mixture(tmp_path, "gpt-oss", **changes)
    with pytest.raises(ValueError, match=message), engine(model, UNVERIFIED, **arguments):
        pass


def test_a_routing_of_the_models_own_is_refused(engine, tiny_model):
    with (
        pytest.raises(InputError, match=r"^PhiMoEForCausalLM .*routing by phimoe_routing_function"),
        engine(
            tiny_model("phimoe"), UNVERIFIED, hf_overrides={"architectures": ["PhiMoEForCausalLM"]}
        ),
    ):
        pass


@pytest.mark.parametrize(
    ("groups", "dtype", "message"),
    [(5, "float32", "5 groups of 12 experts"), (4, "float16", "routed_scaling_factor in float16")],
)
def test_a_missing_kind_of_layer_is_refused(engine, tmp_path, groups, dtype, message):
    with (
        pytest.raises(InputError, match=f"^Glm4MoeForCausalLM .*{message}"),
        engine(save_mixture(tmp_path, "GLM-4.5", n_group=groups), dtype=dtype),
    ):
        pass
    assert torch.get_default_dtype() == torch.float32
