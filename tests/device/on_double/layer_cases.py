"""vLLM's norms and rotary embeddings on the runtime's fused operators."""

import pytest
import torch
from habana_frameworks import machine

from hpu_attn.device import hpu_layers
from tests import models
from tests.device.on_double.checks import check_operators, run_on_fake_hpu
from tests.device.on_double.engines import engine_on_double
from tests.engines import check_greedy

_SCALED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 4, "long_factor": [3.0] * 8}
_LLAMA = models.TINY["llama"]
# Each model's kind and configuration, and the fused norms and rotations in its forward pass.
MODELS = {
    "llama3": ("llama", _LLAMA | {"rope_parameters": _SCALED | _LLAMA3}, 5, 4),
    "yarn": ("llama", _LLAMA | {"rope_parameters": _SCALED | {"rope_type": "yarn"}}, 5, 4),
    "longrope": ("llama", _LLAMA | {"rope_parameters": _SCALED | _LONGROPE}, 5, 0),
    "partial GPT-J": ("glm4", {"head_dim": 16, "partial_rotary_factor": 0.5}, 9, 4),
    "partial NeoX": ("nemotron", {"partial_rotary_factor": 0.5}, 0, 4),
    "a norm for each head": ("qwen3", _LLAMA | {"head_dim": 16}, 9, 4),
    "Gemma's norm": ("gemma2", models.TINY["gemma2"], 9, 4),
}


# Compiling takes seconds, so it is done for the kinds of layer that no other case compiles.
@pytest.mark.parametrize("name", MODELS if machine.lazy else ["partial GPT-J", "Gemma's norm"])
def test_fused_layers_give_the_tokens_of_transformers(tmp_path, name):
    kind, config, norms, rotations = MODELS[name]
    model = models.save_tiny_model(tmp_path, kind, uneven=True, **config)
    flags, prompts = {"VLLM_SKIP_WARMUP": "true"}, models.random_prompts([29])
    options = {"dtype": "float32", "kv_cache_memory_bytes": 2**18}
    count = 12 if machine.lazy else 1
    with engine_on_double(model, flags, **options) as (engine, _):
        check_greedy(engine, model, prompts, count)
        before = machine.calls.copy()
        check_greedy(engine, model, models.random_prompts([29], seed=1), 1)
        served = machine.calls - before
    assert (served["rms_norm"], served["rotary_pos_embedding"]) == (norms, rotations)
    assert not machine.eager_nodes


@pytest.fixture
def vllm_layers():
    """Gives vLLM's modules of norms and of rotary embeddings, with the fused layers registered."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import layernorm, rotary_embedding

    from hpu_attn.vllm_plugin.layers.fused import register_fused_layers

    register_fused_layers()
    with set_current_vllm_config(config := VllmConfig()):
        yield layernorm, rotary_embedding, config.compilation_config


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gemmas_norm_rounds_once_and_keeps_the_dtype(vllm_layers, dtype):
    torch.manual_seed(0)
    norm, x = vllm_layers[0].GemmaRMSNorm(64).to(dtype), (300 * torch.randn(50, 64)).to(dtype)
    norm.requires_grad_(False).weight.normal_(std=0.01)
    exact = x.double() * x.double().square().mean(-1, True).rsqrt() * (1 + norm.weight.double())
    assert norm(x).dtype == dtype
    half_a_step = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(norm(x).double(), exact, rtol=half_a_step, atol=1e-6)


def test_a_norm_over_some_channels_or_one_that_is_switched_off_is_not_fused(vllm_layers):
    layernorm, _, compilation = vllm_layers
    x, before = torch.tensor([[3.0, 4.0, 12.0]]), machine.calls["rms_norm"]
    torch.testing.assert_close(layernorm.RMSNorm(3, 0.0, var_hidden_size=2)(x), x / 12.5**0.5)
    compilation.custom_ops.append("-rms_norm")
    torch.testing.assert_close(layernorm.RMSNorm(3, 0.0)(x), x / (169 / 3) ** 0.5)
    assert machine.calls["rms_norm"] == before


def test_a_rotary_embedding_with_its_own_forward_pass_is_not_replaced(vllm_layers):
    from vllm.model_executor.custom_op import op_registry_oot

    own = {vllm_layers[1].FourierRotaryEmbedding, vllm_layers[1].DeepseekV4ScalingRotaryEmbedding}
    assert not {kind.__name__ for kind in own} & set(op_registry_oot)
    assert "LinearScalingRotaryEmbedding" in op_registry_oot


@pytest.mark.parametrize("check", [check_operators, run_on_fake_hpu])
@pytest.mark.parametrize("neox_style", [True, False])
def test_the_fused_layers_stay_on_the_card(check, neox_style):
    def build(device):
        x = torch.empty(5, 4, 16, dtype=torch.bfloat16, device=device.torch_device)
        weight, cos_sin = x.new_empty(16), x.new_empty(5, 8)

        def program():
            cos, sin = hpu_layers.rotary_factors(cos_sin, neox_style)
            hpu_layers.rotate(hpu_layers.rms_norm(x, weight, 1e-6), cos, sin, neox_style)

        return program

    check(build)
