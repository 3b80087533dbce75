"""The fields of a configuration that transformers' code follows and vLLM's code does not.

`scripts/sweep` finds them. For each, the table has the values under which the two agree.
"""

import math
from collections.abc import Callable, Container, Iterator
from typing import Any

from hpu_attn.vllm_plugin.translation.rope import ropes_of

# The values, or a function that derives them from the configuration. An unset field always agrees.
_Agreeing = dict[str, Container[Any] | Callable[[Any], Container[Any]]]

_NO_BIAS: _Agreeing = {"attention_bias": [False]}
_SILU: _Agreeing = {"hidden_act": ["silu", "swish"]}
_USUAL_HEADS: _Agreeing = {"head_dim": lambda text: [text.hidden_size // text.num_attention_heads]}
# vLLM's LongRoPE pairs channels in NeoX's way, whatever the model does.
_NO_LONGROPE: _Agreeing = {"rope_type": ["default", "linear", "dynamic", "llama3", "yarn"]}
_COHERE: _Agreeing = _NO_BIAS | _SILU | {"tie_word_embeddings": [True]}
# vLLM reads the last two for other models, and neither transformers nor our layer does.
_GATED_DELTA: _Agreeing = (
    _NO_BIAS | _SILU | {"output_gate_type": ["silu", "swish"], "linear_allow_neg_eigval": [False]}
)


def _mscale_in_a_pair(text: Any) -> list[float]:
    """transformers heeds `mscale` and `mscale_all_dim` only together, and vLLM each alone."""
    rope = text.rope_parameters
    return [rope["mscale"] if rope.get("mscale_all_dim") else 1]


def _mscale_all_dim_in_a_pair(text: Any) -> list[float]:
    rope = text.rope_parameters
    return [rope["mscale_all_dim"] if rope.get("mscale") else 0]


def _several_experts(text: Any) -> list[Any]:
    """vLLM does not normalize the weight of a token's only expert."""
    return [] if text.moe_topk == 1 else [text.moe_topk]


def _window_only_if_used(text: Any) -> list[int]:
    """With a window, transformers gives layers of full attention no RoPE even if all are such."""
    return [text.sliding_window] if "sliding_attention" in text.layer_types else []


def _layers_of_one_type(text: Any) -> list[list[str]]:
    return [text.layer_types[:1] * len(text.layer_types)]


def _only_by_layer_type(text: Any) -> list[Any]:
    """transformers ignores a factor for all layers, and one in the default type of RoPE."""
    if getattr(text, "partial_rotary_factor", None):
        return []
    factors = []
    for rope in ropes_of(text):
        factor = rope.get("partial_rotary_factor")
        if rope.get("rope_type", "default") == "default" and factor not in (None, 1):
            return []
        factors.append(factor)
    return factors


def _every_other_layer(text: Any) -> list[list[str]]:
    pairs = ["sliding_attention", "full_attention"] * text.num_hidden_layers
    return [pairs[: text.num_hidden_layers]]


def _chunks_where_rotated(text: Any) -> list[list[str]]:
    return [
        ["chunked_attention" if rotates else "full_attention" for rotates in text.no_rope_layers]
    ]


_DEEPSEEK: _Agreeing = {
    "attention_bias": [False],
    "rope_type": ["default", "yarn", "deepseek_yarn"],
    "attention_factor": [],
    "truncate": [True],
    "mscale": _mscale_in_a_pair,
    "mscale_all_dim": _mscale_all_dim_in_a_pair,
}
_AGREEING: dict[str, _Agreeing] = {
    "AfmoeForCausalLM": _NO_BIAS,
    "Cohere2ForCausalLM": _COHERE | _USUAL_HEADS,
    "Cohere2MoeForCausalLM": _COHERE
    | {"mlp_layer_types": lambda text: [sorted(text.mlp_layer_types)]},  # "dense" comes first.
    "CohereForCausalLM": _COHERE | _USUAL_HEADS,
    "DeepseekV2ForCausalLM": _DEEPSEEK | {"mlp_bias": [False]},
    "DeepseekV3ForCausalLM": _DEEPSEEK,
    "Ernie4_5ForCausalLM": _NO_LONGROPE | {"use_bias": [False]},
    "Ernie4_5_MoeForCausalLM": {"use_bias": [False]},
    "Exaone4ForCausalLM": {"sliding_window": _window_only_if_used},
    "ExaoneMoeForCausalLM": {"sliding_window": _window_only_if_used},
    "FalconForCausalLM": {
        "activation": ["gelu"],
        "ffn_hidden_size": lambda text: [4 * text.hidden_size],
    },
    "FlexOlmoForCausalLM": _NO_BIAS | _SILU | {"rms_norm_eps": [1e-6, 1e-5]},
    "Gemma4ForCausalLM": {
        "hidden_activation": ["gelu_pytorch_tanh"],
        "partial_rotary_factor": _only_by_layer_type,
    },
    "GemmaForCausalLM": _NO_BIAS | {"hidden_act": ["gelu", "gelu_pytorch_tanh"]},
    "Glm4MoeLiteForCausalLM": _DEEPSEEK,
    "GlmForCausalLM": _NO_LONGROPE | {"partial_rotary_factor": [0.5]},
    "GPT2LMHeadModel": {"scale_attn_weights": [True], "scale_attn_by_inverse_layer_idx": [False]},
    "GPTNeoXForCausalLM": _USUAL_HEADS,
    "GptOssForCausalLM": {
        "rms_norm_eps": [1e-5],
        "layer_types": _every_other_layer,
        "rope_type": ["yarn"],
        "attention_factor": [],
        "mscale_all_dim": [],
    },
    "GraniteMoeForCausalLM": _NO_BIAS | _SILU | _USUAL_HEADS,
    "GraniteMoeHybridForCausalLM": _SILU
    | _USUAL_HEADS
    | {"time_step_limit": [(0, math.inf), [0, math.inf]]},
    "GraniteMoeSharedForCausalLM": _NO_BIAS | _USUAL_HEADS,
    "HunYuanMoEV1ForCausalLM": {"moe_topk": _several_experts},
    "Jais2ForCausalLM": {"hidden_act": ["relu2"]},
    "LagunaForCausalLM": _NO_BIAS,
    "Llama4ForCausalLM": _SILU | {"layer_types": _chunks_where_rotated},
    "MellumForCausalLM": _NO_BIAS | _SILU,
    "MiniCPM3ForCausalLM": _NO_BIAS | {"mlp_bias": [False], "mscale_all_dim": []},
    "MiniMaxM2ForCausalLM": _SILU,
    "MixtralForCausalLM": _SILU,
    "MptForCausalLM": {"layer_norm_epsilon": [1e-5], "softmax_scale": []},
    "Olmo3ForCausalLM": _NO_BIAS | _SILU,
    "OlmoeForCausalLM": {
        **_NO_BIAS,
        **_SILU,
        "rms_norm_eps": [1e-5],
        "clip_qkv": [],
        "norm_topk_prob": [False],
    },
    "PhiForCausalLM": _USUAL_HEADS | {"intermediate_size": lambda text: [4 * text.hidden_size]},
    "Qwen2ForCausalLM": _USUAL_HEADS | {"layer_types": _layers_of_one_type},
    "Qwen2MoeForCausalLM": _USUAL_HEADS
    | {"layer_types": lambda text: [["full_attention"] * text.num_hidden_layers]},
    "Qwen3ForCausalLM": _NO_BIAS | {"layer_types": _layers_of_one_type},
    "Qwen3MoeForCausalLM": _NO_BIAS | _SILU,
    "Qwen3NextForCausalLM": _GATED_DELTA,
    "Qwen3_5ForCausalLM": _GATED_DELTA,
    "Qwen3_5MoeForCausalLM": _GATED_DELTA,
    "SeedOssForCausalLM": {"attention_out_bias": [False], "mlp_bias": [False]},
    "StableLmForCausalLM": _SILU,
}
_AGREEING["MPTForCausalLM"] = _AGREEING["MptForCausalLM"]


def ignored_fields(architecture: str, text: Any) -> list[str]:
    """Each as name=value. `text` is transformers' configuration of the text model."""
    ignored = []
    for name, agreeing in _AGREEING.get(architecture, {}).items():
        for value in _values_of(text, name):
            if value not in (agreeing(text) if callable(agreeing) else agreeing):
                ignored.append(f"{name}={value}")
    for rope in ropes_of(text):
        if rope.get("rope_type") == "proportional" and rope.get("factor", 1) != 1:
            ignored.append(f"factor={rope['factor']}")
        if rope.get("llama_4_scaling_beta"):  # Ministral 3's has been restated by now.
            ignored.append(f"llama_4_scaling_beta={rope['llama_4_scaling_beta']}")
    return list(dict.fromkeys(ignored))


def _values_of(text: Any, name: str) -> Iterator[Any]:
    """A field lies in the configuration itself, in its `rope_parameters` or in MPT's part."""
    found = [getattr(text, name, None), getattr(getattr(text, "attn_config", None), name, None)]
    found += [rope.get(name) for rope in ropes_of(text)]
    return (value for value in found if value is not None)
