"""The architectures whose towers are served."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.towers import gemma4, llama4, mistral, qwen, siglip
from hpu_attn.vllm_plugin.towers.layouts import Layout
from hpu_attn.vllm_plugin.towers.program import Parts


class Family(NamedTuple):
    layout: Callable[[Any, torch.dtype], Layout]  # takes transformers' configuration
    parts: Callable[[Any, Any, Arithmetic], Parts]  # takes vLLM's model, and that configuration


_QWEN3 = Family(qwen.Qwen3Layout, qwen.qwen3_parts)
_SMOLVLM = Family(siglip.SmolVlmLayout, siglip.smolvlm_parts)
_FAMILIES = {
    "Gemma3ForConditionalGeneration": Family(siglip.Gemma3Layout, siglip.gemma3_parts),
    "Gemma4ForConditionalGeneration": Family(gemma4.Gemma4Layout, gemma4.gemma4_parts),
    "Glm4vMoeForConditionalGeneration": Family(qwen.GlmLayout, qwen.glm_parts),
    "Idefics3ForConditionalGeneration": _SMOLVLM,
    "Llama4ForConditionalGeneration": Family(llama4.Llama4Layout, llama4.llama4_parts),
    "Mistral3ForConditionalGeneration": Family(mistral.mistral3_layout, mistral.mistral3_parts),
    "PixtralForConditionalGeneration": Family(mistral.pixtral_layout, mistral.pixtral_parts),
    "Qwen2_5_VLForConditionalGeneration": Family(qwen.Qwen25Layout, qwen.qwen25_parts),
    "Qwen3VLForConditionalGeneration": _QWEN3,
    "Qwen3VLMoeForConditionalGeneration": _QWEN3,
    "Qwen3_5ForConditionalGeneration": _QWEN3,
    "Qwen3_5MoeForConditionalGeneration": _QWEN3,
    "SmolVLMForConditionalGeneration": _SMOLVLM,
}


def family_of(architecture: str) -> Family:
    if architecture not in _FAMILIES:
        raise InputError(
            f"hpu_attn does not support the vision tower of {architecture}. Serve its text with "
            "--language-model-only."
        )
    return _FAMILIES[architecture]
