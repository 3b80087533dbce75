"""The towers of Qwen2.5-VL, of Qwen3-VL and Qwen3.5, and of GLM-4.5V, which follows Qwen's."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.config.errors import InputError
from hpu_attn.engine.towers.tower import ImageFields, Patches, Piece
from hpu_attn.vllm_plugin.towers.blocks import Block, PatchAttention, channels_first, convolved
from hpu_attn.vllm_plugin.towers.layouts import (
    CHANNELS,
    Grid,
    Places,
    WholeImages,
    angles_of_two_axes,
    check_patch_numbers,
    field,
)
from hpu_attn.vllm_plugin.towers.program import Parts

_THETA = 10000.0


class _QwenLayout(WholeImages):
    """The processor has cut the patches, and put them in the order of tokens."""

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        self.vision = vision = config.vision_config
        patch_numbers = CHANNELS * vision.temporal_patch_size * vision.patch_size**2
        super().__init__(patch_numbers, vision.spatial_merge_size, dtype)

    def grid(self, image: ImageFields) -> Grid:
        pixels = field(image, "pixel_values")
        check_patch_numbers(pixels, self.patch_numbers)
        _, height, width = image["image_grid_thw"].tolist()
        if len(pixels) != height * width:
            raise InputError(f"The image has {len(pixels)} patches, not {height} by {width}.")
        return Grid(height, width)

    def pixels(self, image: ImageFields, grid: Grid) -> Tensor:
        return image["pixel_values"]

    def angles(self, places: Places) -> Tensor:
        return angles_of_two_axes(places.rows, places.columns, _head_size(self.vision), _THETA)


class Qwen25Layout(_QwenLayout):
    """Most layers attend within windows, so the tokens of each window are put together."""

    def piece(self, pixels: Tensor, grid: Grid) -> Piece:
        patches, tokens = super().piece(pixels, grid)
        assert patches.rotary is not None
        side = _window_side(self.vision)
        rows, columns = np.divmod(tokens, grid.width // self.merge)
        windows = rows // side * grid.width + columns // side + 1
        order = np.argsort(windows, kind="stable")
        token_patches = self.num_patches(1)
        patch_order = torch.arange(len(pixels)).view(-1, token_patches)[order].flatten()
        by_window = Patches(
            pixels=patches.pixels[patch_order],
            rotary=patches.rotary[patch_order],
            windows=torch.from_numpy(windows[order].repeat(token_patches)).int(),
        )
        return Piece(by_window, order)


class Qwen3Layout(_QwenLayout):
    def positions(self, places: Places, grid: Grid) -> Tensor:
        side = math.isqrt(self.vision.num_position_embeddings)
        return _stretching(places, grid, side, "bilinear", align_corners=True).to(self.dtype)


class GlmLayout(_QwenLayout):
    def positions(self, places: Places, grid: Grid) -> Tensor:
        side = self.vision.image_size // self.vision.patch_size
        return _stretching(places, grid, side, "bicubic", align_corners=False).to(self.dtype)

    def most_tokens(self, stated: int) -> int:
        """vLLM states the largest square, but an oblong image can come closer to the limit."""
        return (math.isqrt(stated) + 1) ** 2 - 1


def qwen25_parts(model: Any, config: Any, arithmetic: Arithmetic) -> Parts:
    vision = config.vision_config
    attention = PatchAttention(_head_size(vision), arithmetic)
    in_windows = replace(attention, in_windows=True)
    blocks = [
        _block(layer, attention if number in vision.fullatt_block_indexes else in_windows)
        for number, layer in enumerate(model.visual.blocks)
    ]
    return Parts(
        embedding=_Embedding(model.visual.patch_embed.proj),
        blocks=blocks,
        projector=_Mergers([model.visual.merger]),
        width=vision.out_hidden_size,
        window_size=(_window_side(vision) * vision.spatial_merge_size) ** 2,
    )


def qwen3_parts(model: Any, config: Any, arithmetic: Arithmetic) -> Parts:
    visual = model.visual
    attention = PatchAttention(_head_size(config.vision_config), arithmetic)
    return Parts(
        embedding=_Embedding(visual.patch_embed.proj, table=visual.pos_embed),
        blocks=[_block(layer, attention) for layer in visual.blocks],
        projector=_Mergers([visual.merger, *visual.deepstack_merger_list]),
        width=visual.out_hidden_size,
        taps=tuple(visual.deepstack_visual_indexes),
    )


def glm_parts(model: Any, config: Any, arithmetic: Arithmetic) -> Parts:
    visual = model.visual
    attention = PatchAttention(_head_size(config.vision_config), arithmetic)
    table = visual.embeddings.position_embedding
    return Parts(
        embedding=_Embedding(visual.patch_embed.proj, visual.post_conv_layernorm, table),
        blocks=[_block(layer, attention) for layer in visual.blocks],
        projector=_GlmProjector(visual),
        width=visual.out_hidden_size,
    )


class _Embedding(nn.Module):
    def __init__(
        self,
        convolution: nn.Module,
        norm: nn.Module | None = None,
        table: nn.Embedding | None = None,
    ) -> None:
        super().__init__()
        self.convolution = convolution
        self.norm = norm or nn.Identity()
        self.table = table

    def forward(self, patches: Patches) -> Tensor:
        hidden_states = self.norm(convolved(patches.pixels, self.convolution))
        if self.table is not None:
            assert patches.positions is not None
            of_rows, of_columns = patches.positions.unbind(1)
            weights = (of_rows[:, :, None] * of_columns[:, None, :]).flatten(1)
            hidden_states = hidden_states + weights @ self.table.weight
        return hidden_states[None]


class _Mergers(nn.Module):
    """Qwen3-VL merges the results of some earlier layers too, for the text model's first layers."""

    def __init__(self, mergers: list[nn.Module]) -> None:
        super().__init__()
        self.mergers = nn.ModuleList(mergers)

    def forward(self, *hidden_states: Tensor) -> Tensor:
        pairs = zip(self.mergers, hidden_states, strict=True)
        return torch.cat([merger(states) for merger, states in pairs], 1)


class _GlmProjector(nn.Module):
    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.norm = visual.post_layernorm
        self.downsample = visual.downsample
        self.merger = visual.merger
        self.merge: int = visual.spatial_merge_size

    def forward(self, hidden_states: Tensor) -> Tensor:
        squares = channels_first(self.norm(hidden_states), self.merge)
        return self.merger(convolved(squares, self.downsample))


def _block(layer: Any, attention: PatchAttention) -> Block:
    return Block(
        attention_norm=layer.norm1,
        qkv=layer.attn.qkv,
        attention=attention,
        output=layer.attn.proj,
        mlp_norm=layer.norm2,
        mlp=layer.mlp,
    )


def _stretching(places: Places, grid: Grid, side: int, mode: str, align_corners: bool) -> Tensor:
    """Give [patches, 2, side]: the weights of a square table's rows and columns for each patch.

    They stretch the table over the image. Stretching an identity matrix shows what they are.
    """

    def along(length: int) -> Tensor:
        identity = torch.eye(side)[None, None]
        size = (length, side)
        return functional.interpolate(identity, size, mode=mode, align_corners=align_corners)[0, 0]

    return torch.stack((along(grid.height)[places.rows], along(grid.width)[places.columns]), 1)


def _head_size(vision: Any) -> int:
    return vision.hidden_size // vision.num_heads


def _window_side(vision: Any) -> int:
    """Count the tokens along a window's side."""
    return vision.window_size // vision.spatial_merge_size // vision.patch_size
