"""M-RoPE, which rotates each pair of channels by a token's position in time, height or width.

A pass gathers its tokens' cosines and sines once. Each layer then rotates as for plain RoPE, for
which a Gaudi has an operator.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

from hpu_attn.config.errors import InputError
from hpu_attn.device.hpu_layers import has_fused_layers, rotary_factors, rotate
from hpu_attn.engine.context import ContextEntry
from hpu_attn.vllm_plugin.layers.image_merge import MergedImages
from hpu_attn.vllm_plugin.translation.image_families import MRope

_TIME, _HEIGHT, _WIDTH = range(3)


class MRopeTable(nn.Module):
    """Selects each channel from the row of a plain table that its axis's position names."""

    def __init__(self, plain: Any, axes: Tensor) -> None:
        super().__init__()
        self.plain = plain
        axes = axes.repeat(2)  # A row has the cosines, and then the sines.
        device = plain.cos_sin_cache.device
        self.is_height: Tensor
        self.is_width: Tensor
        self.register_buffer("is_height", (axes == _HEIGHT).to(device), persistent=False)
        self.register_buffer("is_width", (axes == _WIDTH).to(device), persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        """From [tokens, 3] to [tokens, rotary_dim]."""
        rows = self.plain.cos_sin_cache.index_select(0, positions.flatten())
        time, height, width = rows.view(len(positions), 3, -1).unbind(1)
        return torch.where(self.is_width, width, torch.where(self.is_height, height, time))


class PassRotary(nn.Module):
    """Stands in for a layer's rotary embedding, and takes its angles from the running pass."""

    def __init__(self, plain: Any, entry: ContextEntry[MergedImages]) -> None:
        super().__init__()
        self._head_size: int = plain.head_size
        self._is_neox_style: bool = plain.is_neox_style
        self._entry = entry

    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        cos_sin = self._entry.read().cos_sin
        assert cos_sin is not None
        cos_sin = cos_sin.to(query.dtype)
        return self._rotated(query, cos_sin), self._rotated(key, cos_sin)

    def _rotated(self, heads: Tensor, cos_sin: Tensor) -> Tensor:
        by_head = heads.reshape(len(cos_sin), -1, self._head_size)
        if has_fused_layers(heads.device):
            cos, sin = rotary_factors(cos_sin, self._is_neox_style)
            return rotate(by_head, cos, sin, self._is_neox_style).reshape(heads.shape)
        rotary_dim = cos_sin.shape[1]
        cos, sin = cos_sin.chunk(2, 1)
        rotated = ApplyRotaryEmb.forward_static(
            by_head[..., :rotary_dim], cos, sin, self._is_neox_style
        )
        return torch.cat([rotated, by_head[..., rotary_dim:]], -1).reshape(heads.shape)


def use_mrope(
    stack: nn.Module, kind: MRope, rope: Mapping[str, Any], entry: ContextEntry[MergedImages]
) -> MRopeTable | None:
    """Replace the stack's rotary embeddings. A pipeline stage without attention has none."""
    owners: list[Any] = [module for module in stack.modules() if hasattr(module, "rotary_emb")]
    if not owners:
        return None
    plain = owners[0].rotary_emb  # vLLM gives all layers the same one.
    if not isinstance(plain, RotaryEmbedding):
        raise InputError(f"hpu_attn does not support M-RoPE with {rope['rope_type']} scaling.")
    rotary = PassRotary(plain, entry)
    for owner in owners:
        owner.rotary_emb = rotary
    sections = rope.get("mrope_section", kind.default_sections)
    return MRopeTable(plain, _axes(sections, kind.is_interleaved, plain.rotary_dim // 2))


def _axes(sections: list[int], is_interleaved: bool, pairs: int) -> Tensor:
    """Give the axis of each pair of channels, on the host."""
    if len(sections) != 3 or not (is_interleaved or sum(sections) == pairs):
        raise InputError(
            f"Its mrope_section is {sections}, where three numbers must divide {pairs} pairs of "
            "channels among time, height and width."
        )
    axes = torch.full([pairs], _TIME, device="cpu")
    if is_interleaved:
        for axis in (_HEIGHT, _WIDTH):
            axes[axis : 3 * sections[axis] : 3] = axis
    else:
        axes[sections[_TIME] :] = _HEIGHT
        axes[sections[_TIME] + sections[_HEIGHT] :] = _WIDTH
    return axes
