"""Scales of attention that vLLM's code would miss in a configuration of transformers' format."""

import math
from typing import Any

from hpu_attn.vllm_plugin.versions import since


def reads_mscale(model: Any) -> bool:
    """Whether vLLM's YaRN heeds it. Up to 0.27 only that of DeepSeek does."""
    return since("0.35") or model.is_deepseek_mla


def follow_configured_scales(model: Any) -> None:
    """Restate them in the ModelConfig, under the names that vLLM reads."""
    if model.using_transformers_backend():
        return
    text = model.hf_text_config
    if text.model_type == "ministral3":
        _restate_ministral(text)
    elif text.model_type == "llama4_text":
        # vLLM would turn it off up to a --max-model-len of 32,768, though it acts from token 8,192.
        # The choice stays in the configuration too, where the KV pool's keys see it.
        chosen = {"attn_temperature_tuning": bool(text.attn_temperature_tuning)}
        model.override_generation_config = chosen = chosen | model.override_generation_config
        text.attn_temperature_tuning = chosen["attn_temperature_tuning"]


def _restate_ministral(text: Any) -> None:
    rope = text.rope_parameters
    if beta := rope.pop("llama_4_scaling_beta", None):
        length = rope["original_max_position_embeddings"]
        text.llama_4_scaling = {"beta": beta, "original_max_position_embeddings": length}
    is_scaled = rope["rope_type"] == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim")
    if is_scaled and not since("0.35"):
        growth = 0.1 * math.log(max(rope["factor"], 1))
        ratio = (1 + growth * rope.pop("mscale")) / (1 + growth * rope.pop("mscale_all_dim"))
        rope.update(apply_yarn_scaling=False, attn_factor=rope.get("attention_factor") or ratio)
