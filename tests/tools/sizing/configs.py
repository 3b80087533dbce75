"""Configurations of the sizes of well-known models, and the parameters that those have."""

import json

_LLAMA_3 = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}


def _sizes(layers, hidden, inner, heads):
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    return dict(zip(names, (layers, hidden, inner, heads), strict=True))


CONFIGS = {
    "llama3-8b": _LLAMA_3 | _sizes(32, 4096, 14336, 32),
    "llama3-70b": _LLAMA_3 | _sizes(80, 8192, 28672, 64),
    "mixtral-8x7b": _sizes(32, 4096, 14336, 32)
    | {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "vocab_size": 32000,
        "max_position_embeddings": 32768,
    },
    "gemma3-27b": _sizes(62, 5376, 21504, 32)
    | {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "num_key_value_heads": 16,
        "head_dim": 128,
        "sliding_window": 1024,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
    },
    "gpt-oss-20b": _sizes(24, 2880, 2880, 64)
    | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "deepseek-v3": _sizes(61, 7168, 18432, 128)
    | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "vocab_size": 129280,
        "max_position_embeddings": 163840,
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        },
    },
}


def save_config(folder, name, **changes):
    folder.mkdir(exist_ok=True)
    config = {"dtype": "bfloat16"} | CONFIGS[name] | changes
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
