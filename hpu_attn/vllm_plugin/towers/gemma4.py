"""The tower of Gemma 4, which vLLM takes from transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.config.errors import InputError
from hpu_attn.engine.towers.tower import ImageFields, Patches
from hpu_attn.vllm_plugin.towers.blocks import Context, Pairing, PatchAttention, averaged
from hpu_attn.vllm_plugin.towers.layouts import (
    CHANNELS,
    Grid,
    Places,
    WholeImages,
    angles_of_two_axes,
    check_patch_numbers,
    field,
    order_by_token,
)
from hpu_attn.vllm_plugin.towers.program import Parts


class Gemma4Layout(WholeImages):
    """The processor lists the patches row by row, and pads them with the position -1."""

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        self.vision = vision = config.vision_config
        super().__init__(CHANNELS * vision.patch_size**2, vision.pooling_kernel_size, dtype)

    def grid(self, image: ImageFields) -> Grid:
        check_patch_numbers(field(image, "pixel_values"), self.patch_numbers)
        last_column, last_row = image["pixel_position_ids"].amax(0).tolist()
        grid = Grid(last_row + 1, last_column + 1)
        if max(grid) > self.vision.position_embedding_size:
            raise InputError(
                f"The image has {max(grid)} patches along a side, but the vision tower has "
                f"positions for {self.vision.position_embedding_size}."
            )
        return grid

    def pixels(self, image: ImageFields, grid: Grid) -> Tensor:
        return 2 * (image["pixel_values"][order_by_token(grid, self.merge)] - 0.5)

    def angles(self, places: Places) -> Tensor:
        theta = self.vision.rope_parameters["rope_theta"]
        return angles_of_two_axes(places.columns, places.rows, self.vision.head_dim, theta)

    def positions(self, places: Places, grid: Grid) -> Tensor:
        return torch.stack((places.columns, places.rows), 1)


def gemma4_parts(model: Any, config: Any, arithmetic: Arithmetic) -> Parts:
    tower = model.vision_tower
    attention = PatchAttention(config.vision_config.head_dim, arithmetic, Pairing.QUARTERS, scale=1)
    return Parts(
        embedding=_Embedding(tower.patch_embedder),
        blocks=[_Block(layer, attention) for layer in tower.encoder.layers],
        projector=_Projector(tower, model.embed_vision, config.vision_config),
        width=config.text_config.hidden_size,
        pairing=attention.pairing,
    )


class _Embedding(nn.Module):
    def __init__(self, embedder: Any) -> None:
        super().__init__()
        self.linear = embedder.input_proj
        self.tables = embedder.position_embedding_table

    def forward(self, patches: Patches) -> Tensor:
        assert patches.positions is not None
        of_columns = self.tables[0].index_select(0, patches.positions[:, 0])
        of_rows = self.tables[1].index_select(0, patches.positions[:, 1])
        return (self.linear(patches.pixels) + (of_columns + of_rows))[None]


class _Block(nn.Module):
    def __init__(self, layer: Any, attention: PatchAttention) -> None:
        super().__init__()
        self.layer = layer
        self.attention = attention

    def forward(self, hidden_states: Tensor, context: Context) -> Tensor:
        layer = self.layer
        attended = self._attend(layer.input_layernorm(hidden_states), context)
        hidden_states = hidden_states + layer.post_attention_layernorm(attended)
        transformed = layer.mlp(layer.pre_feedforward_layernorm(hidden_states))
        return hidden_states + layer.post_feedforward_layernorm(transformed)

    def _attend(self, hidden_states: Tensor, context: Context) -> Tensor:
        modules = self.layer.self_attn
        by_head = (-1, self.attention.head_size)
        query = modules.q_norm(modules.q_proj(hidden_states).unflatten(2, by_head))
        keys = modules.k_norm(modules.k_proj(hidden_states).unflatten(2, by_head))
        values = modules.v_norm(modules.v_proj(hidden_states).unflatten(2, by_head))
        return modules.o_proj(self.attention(query, keys, values, context))


class _Projector(nn.Module):
    def __init__(self, tower: Any, embedder: nn.Module, vision: Any) -> None:
        super().__init__()
        self.embedder = embedder
        self.merge: int = vision.pooling_kernel_size
        self.factor: float = vision.hidden_size**0.5
        self.standardizes: bool = vision.standardize
        if self.standardizes:
            self.bias = tower.std_bias
            self.scale = tower.std_scale

    def forward(self, hidden_states: Tensor) -> Tensor:
        pooled = averaged(hidden_states, self.merge).float() * self.factor
        if self.standardizes:
            pooled = (pooled - self.bias.float()) * self.scale.float()
        return self.embedder(pooled.to(hidden_states.dtype))
