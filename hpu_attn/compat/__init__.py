"""Our decode kernel behind the calls that vllm-gaudi and vllm-hpu-extension make."""

from hpu_attn.compat.kernel import flat_pa
from hpu_attn.compat.latent import flat_pa_mla

__all__ = ["flat_pa", "flat_pa_mla"]
