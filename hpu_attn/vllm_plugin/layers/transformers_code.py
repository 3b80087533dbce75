"""What a model needs when vLLM runs transformers' own code for it, as for OLMo 2 or StarCoder2."""

from collections.abc import Iterable
from typing import Any

from hpu_attn.errors import InputError


def complete_lm_head(model: Any) -> None:
    """vLLM's LM head replaces that of transformers, and leaves out what some do to their logits."""
    config = model.text_config
    if (scaling := getattr(config, "logits_scaling", 1)) != 1:  # Some multiply, and some divide.
        raise InputError(f"vLLM would ignore its logits_scaling={scaling}. Use --model-impl vllm.")
    if processor := getattr(model, "logits_processor", None):  # Only the last stage has one.
        processor.soft_cap = getattr(config, "final_logit_softcapping", None)


def check_rope_for_graphs(model: Any) -> None:
    """Two kinds of RoPE read a step's last position on the host."""
    for module in model.modules():
        kinds = str(getattr(module, "rope_type", ""))  # one, or one for each kind of layer
        for kind in ("dynamic", "longrope"):
            if kind in kinds:
                raise InputError(
                    f"No graph can hold transformers' code for {kind} RoPE. Use --enforce-eager, "
                    "or --model-impl vllm."
                )


def take_scales(attentions: Iterable[Any]) -> None:
    """Call it after a forward pass, since only then does vLLM learn each layer's scale."""
    for attention in attentions:
        attention.impl.layer._scoring["scale"] = attention.impl.scale
