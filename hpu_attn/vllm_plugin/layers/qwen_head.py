"""The MTP head of Qwen3.5 and Qwen3-Next. vLLM's module for the first imports its image code."""

from vllm.model_executor.models.qwen3_next_mtp import Qwen3NextMTP

from hpu_attn.vllm_plugin.versions.wrapping import overrides


@overrides()
class QwenHead(Qwen3NextMTP):
    def set_moe_parameters(self) -> None:
        """vLLM would insist on experts, to describe them for a balancer that we do not have."""
