"""Restates a configuration of transformers' format under the names that vLLM's code reads."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.rope import ropes_of
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.corrections import note_correction
from hpu_attn.vllm_plugin.versions.wrapping import replace

_Fields = dict[str, Any]

# transformers' code has these built in. Publishers' files state them, and transformers' do not.
_IMPLIED: dict[str, Callable[[Any], _Fields]] = {
    "afmoe": lambda text: {
        "score_func": "sigmoid",
        "route_norm": True,
        "n_group": 1,
        "topk_group": 1,
    },
    "deepseek_v3": lambda text: {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "exaone_moe": lambda text: {"sliding_windows": [text.sliding_window] * text.num_hidden_layers},
    "glm4_moe": lambda text: {"head_dim": text.hidden_size // text.num_attention_heads},
    "glm4_moe_lite": lambda text: {"first_k_dense_replace": text.mlp_layer_types.count("dense")},
    "glm4v_moe_text": lambda text: {
        "head_dim": text.hidden_size // text.num_attention_heads,
        "use_qk_norm": False,
    },
    "hunyuan_v1_dense": lambda text: {"use_qk_norm": True},
    "hunyuan_v1_moe": lambda text: {
        "use_qk_norm": True,
        "use_mixed_mlp_moe": True,
        "num_shared_expert": 1,
        "moe_intermediate_size": text.intermediate_size,
    },
    "minimax_m2": lambda text: {
        "rotary_dim": text.head_dim,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
}


def restate_config(model: Any) -> None:
    """Change the ModelConfig in place, and record each change that alters the model's numbers."""
    text = model.hf_text_config
    _check_rotated_share(model)
    if _has_unused_window(text):
        note_correction(model, "sliding_window")
    if model.model_impl == "transformers":
        return
    if _has_unused_window(text) and text.model_type.startswith("qwen"):
        text.sliding_window = None  # vLLM's code for Qwen would give it to every layer.
    if text.model_type in _IMPLIED and not model.using_transformers_backend():
        for name, value in _IMPLIED[text.model_type](text).items():
            if not hasattr(text, name):
                setattr(text, name, value)
    if text.model_type in _RESTATEMENTS:
        _RESTATEMENTS[text.model_type](model)
    for rope in ropes_of(text):
        if rope.get("rope_type") == "yarn" and not model.is_deepseek_mla:
            _restate_yarn(model, rope)
        elif rope.get("rope_type") == "longrope":
            _restate_longrope(model, rope)


def withhold_unused_window(config: Any) -> None:
    """Take a window that no layer has out of the VllmConfig's cache, where it is every layer's."""
    if _has_unused_window(config.model_config.hf_text_config):
        replace(config.cache_config, "sliding_window", None)


def _has_unused_window(text: Any) -> bool:
    """Whether the configuration has a window, although transformers gives it to no layer."""
    all_are_full = set(getattr(text, "layer_types", None) or []) == {"full_attention"}
    return all_are_full and bool(getattr(text, "sliding_window", None))


def _check_rotated_share(model: Any) -> None:
    """vLLM takes the outer of two values, and transformers one or the other by the type of RoPE."""
    text = model.hf_text_config
    if getattr(text, "partial_rotary_factor", None) is None:
        return
    fields = _saved_fields(model)
    saved = SimpleNamespace(**fields.get("text_config", fields))
    for as_saved, as_read in zip(ropes_of(saved), ropes_of(text), strict=False):
        outer = as_read.get("partial_rotary_factor")
        inner = as_saved.get("partial_rotary_factor", outer)
        if inner != outer:
            raise InputError(
                f"{model.architectures[0]} cannot be served: its partial_rotary_factor is {outer}, "
                f"but {inner} within rope_parameters. Give both the same value in config.json."
            )


def _restate_yarn(model: Any, rope: _Fields) -> None:
    """Before 0.30 vLLM knows only the usual scale of YaRN's sines and cosines."""
    scale = rope.get("attention_factor")
    if scale is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = _yarn_scale(rope, rope["mscale"]) / _yarn_scale(rope, rope["mscale_all_dim"])
    if scale is None or math.isclose(scale, _yarn_scale(rope, 1)):
        return
    is_ministrals = model.hf_text_config.model_type == "ministral3" and rope.get("mscale")
    if not is_ministrals:  # No release has served that one with another scale.
        note_correction(model, "attention_factor")
    if not since("0.30") and not model.using_transformers_backend():
        if is_ministrals:
            del rope["mscale"]
            rope.pop("mscale_all_dim", None)
        rope.update(apply_yarn_scaling=False, attn_factor=scale)


def _yarn_scale(rope: _Fields, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(rope["factor"], 1))


def _restate_longrope(model: Any, rope: _Fields) -> None:
    """vLLM derives the scale from the two lengths, where transformers reads two more fields."""
    original = rope["original_max_position_embeddings"]

    def scale_of(factor: float) -> float:
        return math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))

    by_lengths = model.hf_text_config.max_position_embeddings / original
    scale = rope.get("attention_factor") or scale_of(rope.get("factor") or by_lengths)
    if "short_mscale" not in rope and not math.isclose(scale, scale_of(by_lengths)):
        rope.update(short_mscale=scale, long_mscale=scale)
        note_correction(model, "attention_factor")


def _restate_afmoe(model: Any) -> None:
    """vLLM's own class for its configuration drops the RoPE that transformers saves."""
    saved = _saved_fields(model).get("rope_parameters")
    if saved and saved != model.hf_text_config.rope_parameters:
        model.hf_text_config.rope_parameters = saved
        note_correction(model, "rope_parameters")


def _restate_mellum(model: Any) -> None:
    """vLLM's own class for its configuration drops the window."""
    saved = _saved_fields(model).get("sliding_window")
    if saved and not model.hf_text_config.sliding_window:
        model.hf_text_config.sliding_window = saved
        note_correction(model, "sliding_window")


def _saved_fields(model: Any) -> _Fields:
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    source = model.hf_config_path or model.model
    fields = get_hf_file_to_dict("config.json", source, model.revision) or {}
    return fields if callable(model.hf_overrides) else fields | model.hf_overrides


def _restate_cohere_2(model: Any) -> None:
    """From 0.30 vLLM adds a token to the window, and such entries may be in the KV pool."""
    text = model.hf_text_config
    if text.sliding_window and "sliding_attention" in text.layer_types:
        note_correction(model, "sliding_window")
        if since("0.30"):
            text.sliding_window -= 1


def _restate_deepseek_v2(model: Any) -> None:
    """vLLM routes by groups wherever the configuration has them."""
    text = model.hf_text_config
    if text.topk_method == "greedy" and text.n_group != text.topk_group:
        note_correction(model, "topk_method")
    if text.topk_method == "greedy" and text.n_group != 1:
        text.n_group = text.topk_group = 1


def _restate_llama_4(model: Any) -> None:
    """vLLM would turn it off up to a --max-model-len of 32,768, though it acts from token 8,192."""
    text = model.hf_text_config
    configured = bool(text.attn_temperature_tuning)
    overrides = {"attn_temperature_tuning": configured} | model.override_generation_config
    model.override_generation_config = overrides
    text.attn_temperature_tuning = overrides["attn_temperature_tuning"]
    if bool(text.attn_temperature_tuning) != configured:
        note_correction(model, "attn_temperature_tuning")


def _restate_ministral(model: Any) -> None:
    text = model.hf_text_config
    rope = text.rope_parameters
    if beta := rope.pop("llama_4_scaling_beta", None):
        length = rope["original_max_position_embeddings"]
        text.llama_4_scaling = {"beta": beta, "original_max_position_embeddings": length}


def _restate_qwen3_vl_moe(model: Any) -> None:
    """transformers always normalizes the chosen experts' weights, and so does our text model."""
    if getattr(model.hf_text_config, "norm_topk_prob", None) is False:
        note_correction(model, "norm_topk_prob")


def _restate_qwen3_5(model: Any) -> None:
    """We build it from Qwen3-Next's layers, which read what transformers has built in for it."""
    text = model.hf_text_config
    text.update({"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True})
    if text.model_type == "qwen3_5_text":
        text.update({"num_experts": 0})
    # A text token has the same position in time, height and width, so M-RoPE is plain RoPE.
    if not model.is_multimodal_model:
        text.rope_parameters.pop("mrope_section", None)


_RESTATEMENTS: dict[str, Callable[[Any], None]] = {
    "afmoe": _restate_afmoe,
    "cohere2": _restate_cohere_2,
    "cohere2_moe": _restate_cohere_2,
    "deepseek_v2": _restate_deepseek_v2,
    "llama4_text": _restate_llama_4,
    "mellum": _restate_mellum,
    "ministral3": _restate_ministral,
    "qwen3_5_moe_text": _restate_qwen3_5,
    "qwen3_5_text": _restate_qwen3_5,
    "qwen3_vl_moe_text": _restate_qwen3_vl_moe,
}
