"""What a recurrent layer keeps of each sequence, and the cache that holds it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class StateSize:
    """One layer's sizes on this rank.

    Mamba-2 has other words for them. Its B and C are the keys and queries, its groups the key
    heads, its state size the key size, and its head size the value size.
    """

    key_heads: int
    heads: int  # of the values. Consecutive ones share a key head.
    key_size: int
    value_size: int
    conv_width: int

    @property
    def channels(self) -> int:
        """The queries, keys and values of one token, which all pass through the convolution."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def history(self) -> int:
        """How many earlier tokens the convolution sees."""
        return self.conv_width - 1

    @property
    def conv_shape(self) -> tuple[int, int]:
        return self.history, self.channels

    @property
    def recurrent_shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_size, self.value_size

    def state_bytes(self, conv_dtype: torch.dtype, recurrent_dtype: torch.dtype) -> int:
        conv_bytes = math.prod(self.conv_shape) * conv_dtype.itemsize
        return conv_bytes + math.prod(self.recurrent_shape) * recurrent_dtype.itemsize

    def pending_shapes(self, queries: int) -> tuple[tuple[int, ...], ...]:
        """Those of one sequence's `Pending`."""
        return (
            (queries, self.channels),
            (queries, self.key_heads, self.key_size),
            (queries, self.heads, self.value_size),
            (queries, self.heads),
        )


class Pending(NamedTuple):
    """What a token and its drafts would add to some states. Each begins with [rows, queries]."""

    inputs: Tensor  # of the convolution, in the dtype of its history. The others are float32.
    key: Tensor
    update: Tensor
    log_decay: Tensor

    @classmethod
    def zeros(cls, queries: int, size: StateSize, conv: Tensor) -> "Pending":
        """Make room beside each history of a cache."""
        inputs, *others = [(len(conv), *shape) for shape in size.pending_shapes(queries)]
        in_float32 = [conv.new_zeros(shape, dtype=torch.float32) for shape in others]
        return cls(conv.new_zeros(inputs), *in_float32)

    def read(self, blocks: Tensor) -> "Pending":
        return Pending._make(stored.index_select(0, blocks) for stored in self)

    def write(self, blocks: Tensor, rows: "Pending") -> None:
        """`rows` may have fewer queries."""
        for stored, new in zip(self, rows, strict=True):
            if missing := stored.shape[1] - new.shape[1]:
                new = torch.cat([new, new.new_zeros(len(new), missing, *new.shape[2:])], 1)
            stored.index_copy_(0, blocks, new)


class States(NamedTuple):
    """The states of some sequences."""

    conv: Tensor  # [sequences, history, channels]: the convolution's last inputs, the oldest first
    recurrent: Tensor  # [sequences, heads, key_size, value_size]

    def zero_where(self, is_fresh: Tensor) -> "States":
        # Select, not multiply: a stale block may hold NaN, and 0 * NaN is NaN.
        return States(
            conv=torch.where(is_fresh[:, None, None], 0, self.conv),
            recurrent=torch.where(is_fresh[:, None, None, None], 0, self.recurrent),
        )


class StateCache:
    """One layer's states, one in each block."""

    def __init__(self, conv: Tensor, recurrent: Tensor) -> None:
        self.conv = conv
        self.recurrent = recurrent
        self.pending: Pending | None = None  # with speculation

    @classmethod
    def zeros(
        cls,
        blocks: int,
        size: StateSize,
        conv_dtype: torch.dtype,
        recurrent_dtype: torch.dtype,
        device: torch.device | str,
    ) -> "StateCache":
        conv = torch.zeros(blocks, *size.conv_shape, dtype=conv_dtype, device=device)
        recurrent = torch.zeros(blocks, *size.recurrent_shape, dtype=recurrent_dtype, device=device)
        return cls(conv, recurrent)

    def read(self, blocks: Tensor) -> States:
        """Return copies of these blocks' states. The recurrent ones are in float32."""
        recurrent = self.recurrent.index_select(0, blocks)
        return States(self.conv.index_select(0, blocks), recurrent.float())

    def write(self, blocks: Tensor, states: States) -> None:
        # A compiled graph ends before it writes a tensor that it has read. Nothing lies between
        # these two writes, so it ends only once.
        conv = states.conv.to(self.conv.dtype)
        recurrent = states.recurrent.to(self.recurrent.dtype)
        self.conv.index_copy_(0, blocks, conv)
        self.recurrent.index_copy_(0, blocks, recurrent)
