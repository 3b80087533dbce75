"""vLLM's rotary embeddings on the runtime's fused operator."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import (
    DeepseekScalingRotaryEmbedding,
)

from hpu_attn.device.hpu_layers import rotary_factors, rotate
from hpu_attn.vllm_plugin.versions.wrapping import overrides

# A subclass that keeps all of these differs only in its table of cosines and sines.
_FORWARD_METHODS = ("forward", "forward_native", "forward_static", "forward_oot")


@overrides()
class FusedRotaryEmbedding(RotaryEmbedding):
    def forward_oot(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        cos_sin = self.cos_sin_cache.index_select(0, positions.flatten()).to(query.dtype)
        cos, sin = rotary_factors(cos_sin, self.is_neox_style)

        def rotated(x: Tensor) -> Tensor:
            by_head = x.reshape(positions.numel(), -1, self.head_size)
            return rotate(by_head, cos, sin, self.is_neox_style).reshape(x.shape)

        return rotated(query), None if key is None else rotated(key)


@overrides()
class FusedDeepseekRotaryEmbedding(DeepseekScalingRotaryEmbedding):
    """Its own forward pass is the plain one, written with an indexing that a card runs eagerly."""

    forward_oot: Any = FusedRotaryEmbedding.forward_oot


def fused_rotary_embeddings() -> dict[Any, Any]:
    """Maps each of vLLM's classes to the one that replaces it.

    Llama 3, YaRN, linear and NTK scaling are among them. A class with a forward pass of its own,
    such as LongRoPE's, is left as it is.
    """
    scaled = [kind for kind in _subclasses(RotaryEmbedding) if rotates_plainly(kind)]
    fused = {
        kind: type(f"Fused{kind.__name__}", (kind, FusedRotaryEmbedding), {}) for kind in scaled
    }
    return fused | {
        RotaryEmbedding: FusedRotaryEmbedding,
        DeepseekScalingRotaryEmbedding: FusedDeepseekRotaryEmbedding,
    }


def rotates_plainly(kind: type) -> bool:
    """Whether this class of module is vLLM's plain rotary embedding, but for its table."""
    if not issubclass(kind, RotaryEmbedding):
        return False
    return all(getattr(kind, name) is getattr(RotaryEmbedding, name) for name in _FORWARD_METHODS)


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
