"""What the time of a step depends on in a model. All sizes are those of one card's share."""

from dataclasses import dataclass
from typing import Literal

# What attends to prompts and shared blocks: Habana's operator, torch's, or the CPU's fused kernel.
Program = Literal["fused_sdpa", "plain", "cpu"]


@dataclass(frozen=True)
class AttentionSize:
    """The layers of one cache group."""

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    token_bytes: int  # that one layer reads of one token's K and V
    window: int | None = None
    program: Program = "fused_sdpa"


@dataclass(frozen=True)
class Weights:
    parameters: int = 0
    stored_bytes: int = 0
    in_fp8: bool = False  # whether they are multiplied in FP8


@dataclass(frozen=True)
class ModelSize:
    attention: tuple[AttentionSize, ...]  # The group of the widest window comes first.
    layers: int
    linears: Weights = Weights()  # that every token meets, in all layers
    lm_head: Weights = Weights()


# It stands in where no model is named, as when a recipe's graphs are counted.
LLAMA_3_8B = ModelSize(
    attention=(
        AttentionSize(
            layers=32, heads=32, kv_heads=8, head_size=128, value_size=128, token_bytes=4096
        ),
    ),
    layers=32,
    linears=Weights(parameters=6_979_321_856, stored_bytes=13_958_643_712),
    lm_head=Weights(parameters=525_336_576, stored_bytes=1_050_673_152),
)
