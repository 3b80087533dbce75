"""The tower of Mistral 3, in transformers' format and in Mistral's own (Pixtral, to vLLM)."""

from typing import Any

import torch
from torch import Tensor, nn

from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.config.errors import InputError
from hpu_attn.engine.towers.tower import ImageFields, Patches
from hpu_attn.vllm_plugin.towers.blocks import (
    Block,
    Pairing,
    PatchAttention,
    channels_first,
    convolved,
)
from hpu_attn.vllm_plugin.towers.layouts import (
    CHANNELS,
    Grid,
    Places,
    WholeImages,
    cut_into_patches,
    field,
    frequencies,
    order_by_token,
)
from hpu_attn.vllm_plugin.towers.program import Parts


class _Layout(WholeImages):
    """The processor gives the whole picture, as [channels, height, width], under `name`."""

    def __init__(
        self, vision: Any, name: str, merge: int, theta: float, dtype: torch.dtype
    ) -> None:
        super().__init__(CHANNELS * vision.patch_size**2, merge, dtype)
        self._name = name
        self._patch_size: int = vision.patch_size
        self._frequencies = frequencies(_head_size(vision) // 2, theta)

    def grid(self, image: ImageFields) -> Grid:
        picture = field(image, self._name)
        if picture.dim() != 3 or len(picture) != CHANNELS:
            raise InputError(
                f"The image has the shape {list(picture.shape)}, but the vision tower takes "
                f"{CHANNELS} channels."
            )
        return Grid(picture.shape[1] // self._patch_size, picture.shape[2] // self._patch_size)

    def pixels(self, image: ImageFields, grid: Grid) -> Tensor:
        [by_row] = cut_into_patches(image[self._name][None], self._patch_size)
        return by_row[order_by_token(grid, self.merge)]

    def angles(self, places: Places) -> Tensor:
        of_rows = places.rows[:, None] * self._frequencies[::2]
        of_columns = places.columns[:, None] * self._frequencies[1::2]
        return torch.cat((of_rows, of_columns), 1)


def mistral3_layout(config: Any, dtype: torch.dtype) -> WholeImages:
    vision = config.vision_config
    theta = vision.rope_parameters["rope_theta"]
    return _Layout(vision, "pixel_values", config.spatial_merge_size, theta, dtype)


def pixtral_layout(config: Any, dtype: torch.dtype) -> WholeImages:
    vision = config.vision_config
    return _Layout(vision, "images", _pixtral_merge(vision), vision.rope_theta, dtype)


def mistral3_parts(model: Any, config: Any, arithmetic: Arithmetic) -> Parts:
    modules = model.multi_modal_projector
    projector = _Projector(
        norm=modules.norm,
        merge=config.spatial_merge_size,
        merging=modules.patch_merger.merging_layer,
        mlp=_Mistral3Mlp(modules),
    )
    return _parts(model.vision_tower, projector, Pairing.HALVES, config, arithmetic)


def pixtral_parts(model: Any, config: Any, arithmetic: Arithmetic) -> Parts:
    projector = _Projector(
        norm=model.pre_mm_projector_norm or nn.Identity(),
        merge=_pixtral_merge(config.vision_config),
        merging=model.patch_merger.merging_layer if model.patch_merger else nn.Identity(),
        mlp=model.vision_language_adapter,
    )
    return _parts(model.vision_encoder, projector, Pairing.NEIGHBOURS, config, arithmetic)


def _parts(
    tower: Any, projector: nn.Module, pairing: Pairing, config: Any, arithmetic: Arithmetic
) -> Parts:
    attention = PatchAttention(_head_size(config.vision_config), arithmetic, pairing)
    blocks = [
        Block(
            attention_norm=layer.attention_norm,
            qkv=layer.attention.qkv_proj,
            attention=attention,
            output=layer.attention.o_proj,
            mlp_norm=layer.ffn_norm,
            mlp=layer.feed_forward,
        )
        for layer in tower.transformer.layers
    ]
    return Parts(_Embedding(tower), blocks, projector, config.text_config.hidden_size, pairing)


class _Embedding(nn.Module):
    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.convolution = tower.patch_conv
        self.norm = tower.ln_pre

    def forward(self, patches: Patches) -> Tensor:
        return self.norm(convolved(patches.pixels, self.convolution))[None]


class _Projector(nn.Module):
    def __init__(self, norm: nn.Module, merge: int, merging: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.merge = merge
        self.merging = merging
        self.mlp = mlp

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.mlp(self.merging(channels_first(self.norm(hidden_states), self.merge)))


class _Mistral3Mlp(nn.Module):
    def __init__(self, projector: Any) -> None:
        super().__init__()
        self.first = projector.linear_1
        self.activation = projector.act
        self.second = projector.linear_2

    def forward(self, tokens: Tensor) -> Tensor:
        inner, _ = self.first(tokens)
        embeddings, _ = self.second(self.activation(inner))
        return embeddings


def _pixtral_merge(vision: Any) -> int:
    is_merged = getattr(vision, "mm_projector_id", "") == "patch_merge"
    return vision.spatial_merge_size if is_merged else 1


def _head_size(vision: Any) -> int:
    return vision.hidden_size // vision.num_attention_heads
