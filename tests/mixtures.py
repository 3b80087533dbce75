"""Tiny mixtures of experts: transformers' model type, and what differs from Llama's."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.engines import check_greedy, vllm_metric
from tests.models import random_prompts, reference_model, save_tiny_model

PROMPTS = random_prompts([3, 30, 1, 22], shared=16)
_QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_GROUPS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 3,
}
_DEEPSEEK = _GROUPS | {"num_key_value_heads": 4, "kv_lora_rank": 24, "q_lora_rank": None}
_DEEPSEEK |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
_LOCAL = {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 16}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False, "rope_theta": 100.0}

MIXTURES = {
    "Mixtral": ("mixtral", _LOCAL),
    "Qwen2-MoE": ("qwen2_moe", _QWEN | {"shared_expert_intermediate_size": 40}),
    "Qwen3-MoE": ("qwen3_moe", _QWEN | {"norm_topk_prob": True, "head_dim": 16}),
    "DeepSeek V2": ("deepseek_v2", _DEEPSEEK | {"topk_method": "group_limited_greedy"}),
    "DeepSeek V3": (
        "deepseek_v3",
        _DEEPSEEK | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    ),
    "GLM-4.5": ("glm4_moe", _GROUPS | {"head_dim": 16}),  # It has DeepSeek V3's router.
    "gpt-oss": ("gpt_oss", _LOCAL | {"sliding_window": 11, "rope_parameters": _YARN}),
    "Llama 4": (
        "llama4_text",
        _LOCAL
        | {"num_experts_per_tok": 1, "intermediate_size_mlp": 96, "no_rope_layers": [1, 0]}
        | {"attention_chunk_size": 128, "attn_temperature_tuning": False},
    ),
    "Granite MoE": ("granitemoe", _LOCAL | {"attention_multiplier": 0.25}),
}


def save_mixture(folder, family, **changes):
    """The experts' biases and the scores' correction are random too, and not zero."""
    kind, config = MIXTURES[family]
    model = save_tiny_model(folder, kind, uneven=True, **config | changes)
    weights = load_file(file := Path(model, "model.safetensors"))
    weights |= {k: torch.randn_like(x) / 4 for k, x in weights.items() if k.endswith("_bias")}
    save_file({name: x.clone() for name, x in weights.items()}, file, {"format": "pt"})
    return model


def few_blocks(model):
    """Too few for all of PROMPTS at once. gpt-oss has two groups of layers, each with its own."""
    return 18 if reference_model(model).config.model_type == "gpt_oss" else 12


def check_under_pressure(engine, model):
    """With prefix caching, chunked prefill and preemption."""
    check_greedy(engine, model, PROMPTS, 14)
    assert vllm_metric(engine, "vllm:num_preemptions") > 0
    assert vllm_metric(engine, "vllm:prefix_cache_hits") > 0
