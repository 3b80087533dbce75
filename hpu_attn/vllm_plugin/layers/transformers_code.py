"""What a model needs when vLLM runs transformers' own code for it, as for OLMo 2 or StarCoder2."""

from collections.abc import Iterable
from typing import Any

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.versions.wrapping import replace


def complete_lm_head(model: Any) -> None:
    """vLLM's LM head replaces that of transformers, and leaves out what some do to their logits."""
    config = model.text_config
    if (scaling := getattr(config, "logits_scaling", 1)) != 1:  # Some multiply, and some divide.
        raise InputError(f"vLLM would ignore its logits_scaling={scaling}. Use --model-impl vllm.")
    if processor := getattr(model, "logits_processor", None):  # Only the last stage has one.
        replace(processor, "soft_cap", getattr(config, "final_logit_softcapping", None))


def fix_rope(model: Any) -> None:
    """Two kinds of RoPE read a step's last position on the host, which no graph can hold.

    Within `max_model_len` that never changes their frequencies, so they can keep their first ones.
    """

    def fixed(kind: str) -> str:
        return "default" if kind in ("dynamic", "longrope") else kind

    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        if isinstance(kinds, str):
            module.rope_type = fixed(kinds)
        elif isinstance(kinds, dict):  # one for each type of layer
            module.rope_type = {layer_type: fixed(kind) for layer_type, kind in kinds.items()}


def take_scales(attentions: Iterable[Any]) -> None:
    """Call it after a forward pass, since only then does vLLM learn each layer's scale."""
    for attention in attentions:
        attention.impl.layer.scale = attention.impl.scale
