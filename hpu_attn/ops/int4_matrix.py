"""A matrix of four-bit integers on the host, between a checkpoint's layout and a device's."""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

# The numbers of columns that may share a scale. Larger groups are served as several of the largest.
GROUP_SIZES = (32, 64, 128)
PER_WORD = 8  # four-bit numbers in an int32
_ZERO_BITS = 15


class Int4Matrix(NamedTuple):
    """A matrix, or a stack of them. A number stands for (value - zero) * scale."""

    values: Tensor  # int32 [..., rows, columns / 8], with the first column in the lowest bits
    scales: Tensor  # float32 [..., rows, groups]
    zeros: Tensor  # int32 [..., rows, groups]

    @property
    def columns(self) -> int:
        return self.values.shape[-1] * PER_WORD

    @property
    def group_size(self) -> int:
        return self.columns // self.scales.shape[-1]

    def regrouped(self, stored_size: int, size: int) -> "Int4Matrix":
        """Divide each group into smaller ones. The last stored group may be narrower."""
        if size == stored_size:
            return self
        groups = torch.arange(0, self.columns, size, device=self.values.device) // stored_size
        return Int4Matrix(self.values, self.scales[..., groups], self.zeros[..., groups])

    def dense(self) -> Tensor:
        """The matrix in float32."""
        values = unpacked(self.values).unflatten(-1, (-1, self.group_size))
        return ((values - self.zeros[..., None]) * self.scales[..., None]).flatten(-2)

    def joined(self) -> Tensor:
        """One int32 tensor, in which each group's values are followed by its scale and zero point.

        So those stay with their values however a loader joins, reorders or cuts the matrix. The
        zero point takes the scale's four lowest bits, which are unused if it was stored in 16.
        """
        last = (self.scales.view(torch.int32) & ~_ZERO_BITS) | self.zeros
        by_group = self.values.unflatten(-1, (last.shape[-1], -1))
        return torch.cat([by_group, last[..., None]], -1).flatten(-2)

    @classmethod
    def of_joined(cls, joined: Tensor, group_size: int) -> "Int4Matrix":
        by_group = joined.unflatten(-1, (-1, group_size // PER_WORD + 1))
        last = by_group[..., -1]
        return cls(
            values=by_group[..., :-1].flatten(-2).contiguous(),
            scales=(last & ~_ZERO_BITS).view(torch.float32),
            zeros=last & _ZERO_BITS,
        )


def joined_width(columns: int, group_size: int) -> int:
    return columns // PER_WORD + columns // group_size


def served_group_size(stored_size: int, columns: int) -> int | None:
    """The largest groups that divide both the stored ones and these columns, if there are any."""
    size = gcd(stored_size, columns, GROUP_SIZES[-1])
    return size if size in GROUP_SIZES else None


def unpacked(words: Tensor) -> Tensor:
    """The eight numbers of each int32, from its lowest bits on, along the last axis."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & 15).flatten(-2)


def as_words(pairs: Tensor) -> Tensor:
    """Each four bytes along the last axis as an int32."""
    return pairs.flatten().view(torch.int32).view(*pairs.shape[:-1], -1)


def paired_by_column(low: Tensor, high: Tensor) -> Tensor:
    """Transpose four-bit numbers without widening them.

    Both inputs are uint8 [..., rows, columns / 2]. Each byte of the result, [..., columns, rows],
    has a number of `low` in its low half and the same number of `high` in its high half.
    """
    even = (low & 15) | (high << 4)
    odd = (low >> 4) | (high & 240)
    return torch.stack([even.mT, odd.mT], -2).flatten(-3, -2)
