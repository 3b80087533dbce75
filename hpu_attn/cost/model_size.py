"""What the time of a step depends on in a model. All sizes are those of one card's share.

A recording's header holds a `ModelSize`, and the bounds here are checked when it is read.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

# What attends to prompts and shared blocks: Habana's operator, torch's, or the CPU's fused kernel.
Program = Literal["fused_sdpa", "plain", "cpu"]

# The bounds are far above any model's, and keep products of these numbers within 64 bits.
_Layers = Annotated[int, msgspec.Meta(ge=1, le=2**12)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**16)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**16)]
_TokenBytes = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_Window = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Amount = Annotated[int, msgspec.Meta(ge=0, le=2**44)]


@dataclass(frozen=True)
class AttentionSize:
    """The layers of one cache group."""

    layers: _Layers
    heads: _Size
    kv_heads: _Size
    head_size: _Size
    value_size: _Size
    token_bytes: _TokenBytes  # that one layer reads of one token's K and V
    window: _Window | None = None
    program: Program = "fused_sdpa"


@dataclass(frozen=True)
class RecurrentSize:
    """The layers that keep a state for each sequence, such as Gated DeltaNet and Mamba-2."""

    layers: _Layers
    key_heads: _Size
    heads: _Size
    key_size: _Size
    value_size: _Size
    state_bytes: _Amount  # of one sequence in one layer
    has_delta_rule: bool
    chunk_size: _Size  # in which prompts are scanned
    scan_runs: _Size  # how many prompts a scan has room for, where they lie end to end


@dataclass(frozen=True)
class Weights:
    """Some matrices that a token is multiplied by."""

    parameters: _Amount = 0
    stored_bytes: _Amount = 0
    in_fp8: bool = False  # whether they are multiplied in FP8
    activation_bytes: _Amount = 0  # of one token's inputs and results in all these products
    widening_bytes: _Amount = 0  # that are moved to widen four-bit weights, before each product


@dataclass(frozen=True)
class ExpertsSize:
    """The routed experts. Shared experts and routers are among a model's linears."""

    layers: _Layers
    total: _Size  # in one layer, on all cards
    held: _Size  # of those, on this card, each whole or in part
    top_k: _Size
    expert: Weights  # one of them
    most_gathered_tokens: _Count = 0  # A pass of up to so many copies the experts that it chose.
    runs_every_expert: bool = False  # A larger pass does, or else it calls the device's operator.
    widens_every_expert: bool = False  # for that operator, and not only those that were chosen


@dataclass(frozen=True)
class ModelSize:
    # The group of the widest window comes first.
    attention: Annotated[tuple[AttentionSize, ...], msgspec.Meta(min_length=1, max_length=256)]
    layers: _Layers
    linears: Weights = Weights()  # that every token meets, in all layers
    lm_head: Weights = Weights()
    experts: ExpertsSize | None = None
    hidden_bytes: _Amount = 0  # of one token's hidden state
    tensor_ranks: _Size = 1
    all_reduces: _Count = 0  # in one pass
    sent_bytes: _Amount = 0  # for each token, to the next stage of a pipeline
    recurrent: RecurrentSize | None = None


# It stands in where no model is named, as when a recipe's graphs are counted.
LLAMA_3_8B = ModelSize(
    attention=(
        AttentionSize(
            layers=32, heads=32, kv_heads=8, head_size=128, value_size=128, token_bytes=4096
        ),
    ),
    layers=32,
    linears=Weights(
        parameters=6_979_321_856, stored_bytes=13_958_643_712, activation_bytes=4_456_448
    ),
    lm_head=Weights(parameters=525_336_576, stored_bytes=1_050_673_152, activation_bytes=264_704),
    hidden_bytes=8192,
)
