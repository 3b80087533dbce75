"""What makes each family's model tiny, and turns on the features that its other fields steer."""

VOCABULARY = 256
POSITIONS = 48


def _each(names, value):
    return dict.fromkeys(names.split(), value)


# Each applies to the families whose configuration has a field of that name.
SIZES = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": 2 * VOCABULARY,  # A variant doubles the vocabulary.
    **_each("max_position_embeddings n_positions max_seq_len", POSITIONS),
    **_each("hidden_size n_embd d_model", 64),
    **_each("intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size dff", 96),
    **_each("num_hidden_layers n_layer n_layers num_layers", 2),
    **_each("num_attention_heads n_head n_heads", 4),
    **_each("head_dim kv_channels", 16),
    **_each("num_experts num_local_experts n_routed_experts moe_num_experts", 8),
    **_each("num_experts_per_tok moe_k moe_topk", 2),
    **_each("moe_intermediate_size expert_ffn_hidden_size", 24),
    **_each("shared_expert_intermediate_size shared_intermediate_size", 40),
    **_each("kv_lora_rank q_lora_rank", 24),
    **_each("qk_nope_head_dim v_head_dim", 16),
    "qk_rope_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "num_key_value_heads": 2,
    "n_group": 2,
    "topk_group": 1,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "sliding_window": 11,
    **_each("sliding_window_pattern global_attn_every_n_layers no_rope_layer_interval", 2),
    "max_window_layers": 0,
    "query_pre_attn_scalar": 24,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_GRANITE = {"attention_multiplier": 0.2}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 3, 3]}
_QWEN3_ROPE = _QWEN_ROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
_QWEN3_5_ROPE = _QWEN3_ROPE | {"mrope_section": [1, 1, 0]}  # A quarter of each head is rotated.
_GLM_ROPE = _QWEN_ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": POSITIONS // 4}
_YARN |= {"rope_theta": 1000.0, "beta_fast": 32.0, "beta_slow": 1.0}
_HUNYUAN_ROPE = {"rope_type": "dynamic", "alpha": 10.0, "factor": 1.0, "rope_theta": 100.0}
_MINISTRAL_ROPE = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}

FAMILY_SETTINGS = {
    "cohere": {"logit_scale": 0.5},
    "cohere2": {"logit_scale": 0.5},
    "cohere2_moe": {"logit_scale": 0.5, "num_shared_experts": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 1000.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_top_k": 2},
    },
    "deepseek_v2": _LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT,
    "falcon": {"ffn_hidden_size": 256},
    "gemma2": {"attn_logit_softcapping": 2.0},
    "gemma3_text": _MIXED,
    "gemma3n_text": _MIXED | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 8},
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": _MIXED["layer_types"] * 2}
    | {"global_head_dim": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
    | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
    | {"enable_moe_block": True, "top_k_experts": 2},
    "glm4_moe": {"head_dim": 16},
    "glm4_moe_lite": _LATENT,
    "glm4v_moe_text": {"head_dim": 16, "rope_parameters": _GLM_ROPE},
    "gpt_oss": {"rope_parameters": _YARN | {"truncate": False}},
    "gptj": {"rotary_dim": 8},
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE | _HYBRID | _MAMBA | {"position_embedding_type": "rope"},
    "granitemoeshared": _GRANITE,
    "hunyuan_v1_dense": {"rope_parameters": _HUNYUAN_ROPE},
    "hunyuan_v1_moe": {"rope_parameters": _HUNYUAN_ROPE},
    "laguna": _MIXED,
    "llama4_text": {"num_experts_per_tok": 1, "attention_chunk_size": 16, "floor_scale": 8},
    "longcat_flash": _LATENT | {"zero_expert_num": 2, "num_layers": 1},
    "mellum": _MIXED,
    "minicpm3": _LATENT | {"dim_model_base": 32},
    "ministral3": {"rope_parameters": _MINISTRAL_ROPE},
    "phi": {"intermediate_size": 256, "num_key_value_heads": 4},
    "phi3": {"original_max_position_embeddings": POSITIONS // 2},
    "qwen2_5_vl_text": {"rope_parameters": _QWEN_ROPE},
    "qwen2_vl_text": {"rope_parameters": _QWEN_ROPE},
    "qwen3_5_moe_text": _HYBRID | {"rope_parameters": _QWEN3_5_ROPE},
    "qwen3_5_text": _HYBRID | {"rope_parameters": _QWEN3_5_ROPE},
    "qwen3_next": _HYBRID,
    "qwen3_vl_moe_text": {"rope_parameters": _QWEN3_ROPE},
    "qwen3_vl_text": {"rope_parameters": _QWEN3_ROPE},
    "vaultgemma": {"attn_logit_softcapping": 2.0},
    "youtu": _LATENT,
}

_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_LAYERS = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGES = _LAYERS | {"image_size": 28, "patch_size": 14}
_PROJECTOR = _each("vision_output_dim projector_input_dim projector_output_dim", 16)
_QWEN = _TOWER | {"depth": 1, "num_heads": 2, "embed_dim": 16, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}

# Multimodal checkpoints: the type of the text model, and the vision tower.
MULTIMODAL = {
    "gemma3": ("gemma3_text", _IMAGES),
    "gemma4": ("gemma4_text", _LAYERS | {"position_embedding_size": 4}),
    "glm4v_moe": ("glm4v_moe_text", _QWEN),
    "idefics3": ("llama", _IMAGES),
    "llama4": ("llama4_text", _IMAGES | _PROJECTOR),
    "mistral3": ("ministral3", _IMAGES),
    "qwen2_vl": ("qwen2_vl_text", _QWEN),
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN),
    "qwen3_5": ("qwen3_5_text", _QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN),
    "qwen3_vl": ("qwen3_vl_text", _QWEN3),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _QWEN3),
    "smolvlm": ("llama", _IMAGES),
}
