"""The layers that replace vLLM's own on a Gaudi, through `CustomOp.register_oot`."""

from functools import cache

from vllm.model_executor.custom_op import CustomOp

from hpu_attn.vllm_plugin.layers.norm import fused_norms
from hpu_attn.vllm_plugin.layers.rotary import fused_rotary_embeddings


@cache  # vLLM refuses a second registration.
def register_fused_layers() -> None:
    """Makes every model that this process builds from now on use the runtime's fused operators."""
    for original, fused in (fused_norms() | fused_rotary_embeddings()).items():
        CustomOp.register_oot(fused, name=original.__name__)
        # Registering renames the operator, and vLLM's `custom_ops` setting goes by the old name.
        fused.name = original.name
