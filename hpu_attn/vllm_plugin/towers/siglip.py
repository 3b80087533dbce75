"""The towers of Gemma 3 and SmolVLM, which are both SigLIP's."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.engine.towers.tower import Patches
from hpu_attn.vllm_plugin.towers.blocks import Block, PatchAttention, averaged, convolved
from hpu_attn.vllm_plugin.towers.layouts import Grid, Tiles, cut_into_patches, order_by_token
from hpu_attn.vllm_plugin.towers.program import Parts


class _SiglipLayout(Tiles):
    """`order` lists a tile's patches as the tower gets them, and `table_rows` their positions."""

    order: Tensor
    table_rows: Tensor

    def patches(self, tiles: Tensor) -> Patches:
        pixels = cut_into_patches(tiles, self.patch_size)[:, self.order]
        return Patches(pixels.flatten(0, 1), positions=self.table_rows.repeat(len(tiles)))


class Gemma3Layout(_SiglipLayout):
    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        vision = config.vision_config
        super().__init__(vision.image_size, vision.patch_size, config.mm_tokens_per_image, dtype)
        merge = self.side // math.isqrt(self.tile_tokens)
        self.order = order_by_token(Grid(self.side, self.side), merge)
        self.table_rows = self.order


class SmolVlmLayout(_SiglipLayout):
    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        vision = config.vision_config
        side = vision.image_size // vision.patch_size
        tokens = (side // config.scale_factor) ** 2
        super().__init__(vision.image_size, vision.patch_size, tokens, dtype)
        self.order = torch.arange(self.tile_patches)
        # transformers rounds fractions of the side. Unless that is a power of two, some patches
        # then get the position before their own.
        fractions = torch.arange(side) * (1 / torch.tensor(side))
        along_side = torch.bucketize(fractions, torch.arange(1 / side, 1, 1 / side), right=True)
        self.table_rows = (along_side[:, None] * side + along_side).flatten()


def gemma3_parts(model: Any, config: Any, arithmetic: Arithmetic) -> Parts:
    tower = model.vision_tower.vision_model
    projector = _Gemma3Projector(tower.post_layernorm, model.multi_modal_projector)
    return _parts(tower, projector, config, arithmetic)


def smolvlm_parts(model: Any, config: Any, arithmetic: Arithmetic) -> Parts:
    tower = model.model.vision_model
    projector = _SmolVlmProjector(tower.post_layernorm, model.model.connector)
    return _parts(tower, projector, config, arithmetic)


def _parts(tower: Any, projector: nn.Module, config: Any, arithmetic: Arithmetic) -> Parts:
    vision = config.vision_config
    attention = PatchAttention(vision.hidden_size // vision.num_attention_heads, arithmetic)
    blocks = [
        Block(
            attention_norm=layer.layer_norm1,
            qkv=layer.self_attn.qkv_proj,
            attention=attention,
            output=layer.self_attn.out_proj,
            mlp_norm=layer.layer_norm2,
            mlp=layer.mlp,
        )
        for layer in tower.encoder.layers
    ]
    return Parts(_Embedding(tower.embeddings), blocks, projector, config.text_config.hidden_size)


class _Embedding(nn.Module):
    def __init__(self, embeddings: Any) -> None:
        super().__init__()
        self.convolution = embeddings.patch_embedding
        self.table = embeddings.position_embedding
        self.tile_patches: int = embeddings.num_patches

    def forward(self, patches: Patches) -> Tensor:
        hidden_states = convolved(patches.pixels, self.convolution) + self.table(patches.positions)
        return hidden_states.unflatten(0, (-1, self.tile_patches))


class _Gemma3Projector(nn.Module):
    def __init__(self, norm: nn.Module, projector: Any) -> None:
        super().__init__()
        self.norm = norm
        self.token_norm = projector.mm_soft_emb_norm
        self.weight = projector.mm_input_projection_weight
        self.merge: int = projector.kernel_size

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.token_norm(averaged(self.norm(hidden_states), self.merge)) @ self.weight


class _SmolVlmProjector(nn.Module):
    def __init__(self, norm: nn.Module, connector: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.connector = connector

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.connector(self.norm(hidden_states)).flatten(0, 1)
