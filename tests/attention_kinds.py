"""Tiny models with MLA and with chunked attention: transformers' model type, and its changes."""

_LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
_LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 2, "uneven": True}
_LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_YARN |= {
    "rope_theta": 1e4,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
_GROUPS = {"n_group": 1, "topk_group": 1}

KINDS = {
    "DeepSeek V2": ("deepseek_v2", _LATENT | {"q_lora_rank": None}),
    "DeepSeek V2 with q_lora_rank": ("deepseek_v2", _LATENT | {"q_lora_rank": 24}),
    "DeepSeek V3": ("deepseek_v3", _LATENT | _GROUPS | {"q_lora_rank": None}),
    "DeepSeek V3 with q_lora_rank": (
        "deepseek_v3",
        _LATENT | _GROUPS | {"q_lora_rank": 24, "rope_parameters": _YARN},
    ),
    "Llama 4": (
        "llama4_text",
        {"head_dim": 16, "attention_chunk_size": 12, "no_rope_layers": [1, 0]}
        | {"interleave_moe_layer_step": 3, "intermediate_size_mlp": 96, "num_local_experts": 2},
    ),
}
