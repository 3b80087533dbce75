"""vLLM's RMSNorm layers on the runtime's fused operator."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from hpu_attn.device.hpu_layers import rms_norm
from hpu_attn.vllm_plugin.versions.wrapping import overrides

Normed = Tensor | tuple[Tensor, Tensor]  # With a residual, the new residual follows the result.


@overrides()
class FusedRMSNorm(RMSNorm):
    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Normed:
        # The operator always takes a weight, and its mean is over every channel.
        if not self.has_weight or self.variance_size_override is not None:
            return self.forward_native(x, residual)
        return _add_and_norm(x, residual, self.weight, self.variance_epsilon)


@overrides()
class FusedGemmaRMSNorm(GemmaRMSNorm):
    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Normed:
        # In bfloat16, adding one would round away most of a small weight.
        return _add_and_norm(x, residual, self.weight.float() + 1, self.variance_epsilon)


def fused_norms() -> dict[Any, Any]:
    """Maps each of vLLM's classes to the one that replaces it."""
    return {RMSNorm: FusedRMSNorm, GemmaRMSNorm: FusedGemmaRMSNorm}


def _add_and_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Normed:
    if residual is None:
        return rms_norm(x, weight, eps)
    added = (x + residual).to(x.dtype)
    return rms_norm(added, weight, eps), added
