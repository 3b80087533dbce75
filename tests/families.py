"""Tiny models of many dense families: transformers' model type, and what differs from Llama's."""

_HEAD = {"head_dim": 16}
_FULL_HEADS = {"num_key_value_heads": 4}
_MIXED = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 2.0, "residual_multiplier": 0.5}
_FALCON = {"multi_query": False, "parallel_attn": False, "bias": True}

FAMILIES = {
    "Arcee": ("arcee", {}),
    "Cohere": ("cohere", {"logit_scale": 0.5}),
    "Cohere 2": ("cohere2", _MIXED | {"logit_scale": 0.5}),
    "ERNIE 4.5": ("ernie4_5", _HEAD),
    "EXAONE 4": ("exaone4", _MIXED),
    "Falcon": ("falcon", {}),
    "Falcon with ALiBi": ("falcon", _FALCON | {"alibi": True}),
    "Gemma": ("gemma", _HEAD),
    "Gemma 3": ("gemma3_text", _HEAD | _MIXED | {"query_pre_attn_scalar": 24}),
    # Its two layers differ in KV heads and in head size.
    "Gemma 4": (
        "gemma4_text",
        _HEAD
        | _MIXED
        | {"global_head_dim": 24, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
        | {"hidden_size_per_layer_input": 0},
    ),
    "GLM-4": ("glm4", _HEAD),
    "GPT-J": ("gptj", _FULL_HEADS | {"rotary_dim": 8}),
    "GPT-NeoX": ("gpt_neox", _FULL_HEADS),
    "GPTBigCode": ("gpt_bigcode", {"num_key_value_heads": 1}),
    "Granite": ("granite", _GRANITE | {"logits_scaling": 2.0}),
    "MPT": ("mpt", {}),
    "Nemotron": ("nemotron", {}),
    "OLMo 2": ("olmo2", {}),
    "OLMo 3": ("olmo3", _MIXED),
    "OPT": ("opt", _FULL_HEADS | {"ffn_dim": 96, "init_std": 0.25}),
    "OPT with a projection": (
        "opt",
        _FULL_HEADS | {"ffn_dim": 96, "init_std": 0.25, "word_embed_proj_dim": 32},
    ),
    "Phi": ("phi", _FULL_HEADS | {"intermediate_size": 256}),
    "Phi-3": ("phi3", {}),
    "Qwen3": ("qwen3", _HEAD),
    "Seed-OSS": ("seed_oss", _HEAD),
    "SmolLM3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "StableLM": ("stablelm", {}),
    "StarCoder2": ("starcoder2", {"sliding_window": 11}),
    "VaultGemma": ("vaultgemma", _HEAD | _MIXED),
}
