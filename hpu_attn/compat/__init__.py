"""Our decode kernel behind the call that vllm-gaudi and vllm-hpu-extension make."""

from hpu_attn.compat.kernel import flat_pa

__all__ = ["flat_pa"]
