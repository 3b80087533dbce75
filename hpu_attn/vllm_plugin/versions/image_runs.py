"""Gemma's image tokens see each other: which layers let them, and steps that keep them together."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.request import Request

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.towers.limits import ImageLimits


def looks_ahead(model: Any) -> bool:
    """Whether a ModelConfig's image tokens see each other, in any of its layers."""
    text = model.hf_text_config
    if not model.is_multimodal_model:
        return False
    is_asked = getattr(text, "use_bidirectional_attention", None) == "vision"
    return text.model_type == "gemma3_text" or is_asked


def let_layers_look_ahead(attentions: Mapping[str, Any], config: VllmConfig) -> None:
    """In Gemma 3 all of vLLM's Attention layers do, and in Gemma 4 those with a window."""
    if not looks_ahead(config.model_config):
        return
    text = config.model_config.hf_text_config
    tokens = _longest_run(config)
    _check_steps_hold(tokens, config)
    for name, attention in attentions.items():
        has_window = text.layer_types[extract_layer_index(name)] == "sliding_attention"
        if has_window or text.model_type == "gemma3_text":
            attention.impl.layer.image_tokens = tokens


def _check_steps_hold(tokens: int, config: VllmConfig) -> None:
    scheduling = config.scheduler_config
    for name, limit in (
        ("--max-num-batched-tokens", scheduling.max_num_batched_tokens),
        ("--max-num-scheduled-tokens", scheduling.max_num_scheduled_tokens),
        ("--long-prefill-token-threshold", scheduling.long_prefill_token_threshold),
    ):
        if limit and limit < tokens:
            raise InputError(
                f"{name} is {limit}, but the {tokens} tokens of an image see each other, and so "
                f"must be in one step. Use {tokens} or more, or --language-model-only."
            )


def tokens_before_a_split_image(request: Request, start: int, count: int) -> int:
    """Shorten a chunk of `count` tokens from position `start`, if it would end within an image.

    A chunk may start within one. The keys before it were computed with the whole image.
    """
    last = start + count - 1
    for feature in request.mm_features:
        placeholder = feature.mm_position
        if placeholder.offset <= last < placeholder.offset + placeholder.length:
            for run_first, run_last in placeholder.extract_embeds_range():
                if run_first <= last < run_last:
                    return max(0, run_first - start)
    return count


def _longest_run(config: VllmConfig) -> int:
    """Gemma 3 may crop an image into several, which have a run each."""
    of_gemma3 = getattr(config.model_config.hf_config, "mm_tokens_per_image", None)
    return of_gemma3 or ImageLimits(config).most_tokens
