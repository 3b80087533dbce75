"""Families that vLLM from 0.35 leaves to transformers' code, on the Llama code that it still has.

Only there do the fused RoPE and the fused all-reduce apply.
"""

from typing import Any, ClassVar

from vllm.model_executor.models.llama import LlamaForCausalLM

from hpu_attn.vllm_plugin.versions.wrapping import overrides

__all__ = ["LlamaForCausalLM", "Phi3ForCausalLM", "Qwen2ForCausalLM"]


@overrides()
class Qwen2ForCausalLM(LlamaForCausalLM):
    """Its queries, keys and values have biases."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        vllm_config.model_config.hf_config.qkv_bias = True
        super().__init__(vllm_config=vllm_config, prefix=prefix)


@overrides()
class Phi3ForCausalLM(LlamaForCausalLM):
    """Its checkpoints hold the projections already joined."""

    packed_modules_mapping: ClassVar = {name: [name] for name in ("qkv_proj", "gate_up_proj")}
