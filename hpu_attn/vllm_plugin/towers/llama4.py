"""The tower of Llama 4."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.engine.towers.tower import Patches
from hpu_attn.vllm_plugin.towers.blocks import Block, Pairing, PatchAttention
from hpu_attn.vllm_plugin.towers.layouts import (
    Grid,
    Tiles,
    angles_of_two_axes,
    cosines_and_sines,
    cut_into_patches,
    places_by_token,
)
from hpu_attn.vllm_plugin.towers.program import Parts


class Llama4Layout(Tiles):
    """A tile ends with one more patch, for its class token. That is not rotated."""

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        vision = config.vision_config
        side = vision.image_size // vision.patch_size
        tokens = int(side * vision.pixel_shuffle_ratio) ** 2
        super().__init__(vision.image_size, vision.patch_size, tokens, dtype)
        self.tile_patches += 1
        places = places_by_token(Grid(side, side), merge=1)
        theta = vision.rope_parameters["rope_theta"]
        angles = angles_of_two_axes(places.columns + 1, places.rows + 1, _head_size(vision), theta)
        self._rotary = cosines_and_sines(_with_class_token(angles), dtype)

    def patches(self, tiles: Tensor) -> Patches:
        pixels = _with_class_token(cut_into_patches(tiles, self.patch_size))
        return Patches(pixels.flatten(0, 1), rotary=self._rotary.repeat(len(tiles), 1))


def llama4_parts(model: Any, config: Any, arithmetic: Arithmetic) -> Parts:
    tower = model.vision_model
    attention = PatchAttention(_head_size(config.vision_config), arithmetic, Pairing.NEIGHBOURS)
    blocks = [
        Block(
            attention_norm=layer.input_layernorm,
            qkv=layer.self_attn.qkv_proj,
            attention=attention,
            output=layer.self_attn.o_proj,
            mlp_norm=layer.post_attention_layernorm,
            mlp=layer.mlp,
        )
        for layer in tower.model.layers
    ]
    return Parts(
        embedding=_Embedding(tower),
        blocks=blocks,
        projector=_Projector(tower, model.multi_modal_projector),
        width=config.text_config.hidden_size,
        pairing=attention.pairing,
    )


class _Embedding(nn.Module):
    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.linear = tower.patch_embedding.linear
        self.class_embedding = tower.class_embedding
        self.table = tower.positional_embedding_vlm
        self.norm = tower.layernorm_pre

    def forward(self, patches: Patches) -> Tensor:
        embedded, _ = self.linear(patches.pixels)
        by_tile = embedded.unflatten(0, (-1, len(self.table)))
        class_tokens = self.class_embedding.expand(len(by_tile), 1, -1)
        return self.norm(torch.cat((by_tile[:, :-1], class_tokens), 1) + self.table)


class _Projector(nn.Module):
    def __init__(self, tower: Any, projector: nn.Module) -> None:
        super().__init__()
        self.norm = tower.layernorm_post
        self.adapter = tower.vision_adapter
        self.projector = projector

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.projector(self.adapter(self.norm(hidden_states[:, :-1])).flatten(0, 1))


def _with_class_token(by_patch: Tensor) -> Tensor:
    return functional.pad(by_patch, (0, 0, 0, 1))


def _head_size(vision: Any) -> int:
    return vision.hidden_size // vision.num_attention_heads
