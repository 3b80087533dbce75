"""The layers of a tower's stack. Hidden states are [tiles or 1, patches, hidden_size]."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hpu_attn.attention.kernels import patches
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.device import hpu_layers


class Pairing(Enum):
    """Which of a head's channels are rotated together."""

    HALVES = auto()  # channel i with i + head_size / 2
    NEIGHBOURS = auto()
    QUARTERS = auto()  # as HALVES, within each half of the head


class Context(NamedTuple):
    """What all the layers read in one run. The cosines and sines are [patches, 1, head_size]."""

    cos: Tensor | None
    sin: Tensor | None
    padding_mask: Tensor | None
    window_mask: Tensor | None


@dataclass(frozen=True)
class PatchAttention:
    """Stands in for vLLM's MMEncoderAttention, with the rotation that comes before it."""

    head_size: int
    arithmetic: Arithmetic
    pairing: Pairing = Pairing.HALVES
    scale: float | None = None  # by default 1 / sqrt(head_size)
    in_windows: bool = False

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, context: Context) -> Tensor:
        """From [rows, patches, heads, head_size] to [rows, patches, heads * head_size]."""
        query = self._rotated(query, context)
        keys = self._rotated(keys, context)
        scale = self.scale or self.head_size**-0.5
        if self.in_windows:
            assert context.window_mask is not None
            output = patches.attend_in_windows(
                query, keys, values, context.window_mask, scale, self.arithmetic
            )
        else:
            output = patches.attend(
                query, keys, values, context.padding_mask, scale, self.arithmetic
            )
        return output.flatten(2)

    def _rotated(self, heads: Tensor, context: Context) -> Tensor:
        if context.cos is None or context.sin is None:
            return heads
        by_patch = heads.flatten(0, 1)
        if self.pairing is not Pairing.QUARTERS:
            return self._rotate(by_patch, context.cos, context.sin).reshape(heads.shape)
        halves = zip(
            by_patch.chunk(2, -1), context.cos.chunk(2, -1), context.sin.chunk(2, -1), strict=True
        )
        rotated = [self._rotate(half, cos, sin) for half, cos, sin in halves]
        return torch.cat(rotated, -1).reshape(heads.shape)

    def _rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        neox_style = self.pairing is not Pairing.NEIGHBOURS
        if self.arithmetic.hpu_ops is not None:
            return hpu_layers.rotate(heads, cos, sin, neox_style)
        if neox_style:
            first, second = heads.chunk(2, -1)
            partners = torch.cat((-second, first), -1)
        else:
            partners = torch.stack((-heads[..., 1::2], heads[..., ::2]), -1).flatten(-2)
        return heads * cos + partners * sin


def rotary_factors(cos_sin: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor]:
    """Give each channel its cosine and its sine, from those of each pair."""
    if pairing is not Pairing.QUARTERS:
        return hpu_layers.rotary_factors(cos_sin, pairing is Pairing.HALVES)
    by_half = cos_sin.view(len(cos_sin), 2, 2, -1)
    by_channel = torch.cat((by_half, by_half), -1).flatten(2)
    return by_channel[:, :1], by_channel[:, 1:]


class Block(nn.Module):
    """A layer with a norm before its attention and one before its MLP, as most towers have."""

    def __init__(
        self,
        *,
        attention_norm: nn.Module,
        qkv: nn.Module,
        attention: PatchAttention,
        output: nn.Module,
        mlp_norm: nn.Module,
        mlp: nn.Module,
    ) -> None:
        super().__init__()
        self.attention_norm = attention_norm
        self.qkv = qkv
        self.attention = attention
        self.output = output
        self.mlp_norm = mlp_norm
        self.mlp = mlp

    def forward(self, hidden_states: Tensor, context: Context) -> Tensor:
        qkv, _ = self.qkv(self.attention_norm(hidden_states))
        query, keys, values = qkv.unflatten(2, (3, -1, self.attention.head_size)).unbind(2)
        attended, _ = self.output(self.attention(query, keys, values, context))
        hidden_states = hidden_states + attended
        return hidden_states + self.mlp(self.mlp_norm(hidden_states))


def convolved(patch_numbers: Tensor, convolution: Any) -> Tensor:
    """Apply a convolution whose stride is its size, as a product with each patch's numbers."""
    return functional.linear(patch_numbers, convolution.weight.flatten(1), convolution.bias)


def channels_first(hidden_states: Tensor, merge: int) -> Tensor:
    """Give each token its square of patches, laid out as a convolution or `unfold` reads it."""
    by_token = hidden_states.reshape(-1, merge * merge, hidden_states.shape[-1])
    return by_token.transpose(1, 2).flatten(1)


def averaged(hidden_states: Tensor, merge: int) -> Tensor:
    """Give each token the mean of its square of patches."""
    by_token = hidden_states.reshape(-1, merge * merge, hidden_states.shape[-1])
    return by_token.float().mean(1).to(hidden_states.dtype)
