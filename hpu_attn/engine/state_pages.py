"""Lays recurrent states into the K and V of attention's blocks, bit for bit.

A block has two pages of equal size, one of K and one of V, which are taken as 32-bit words. K may
hold anything. But the contiguous path multiplies other blocks' V by zero, so V must stay finite.
Each byte of V therefore gives up the bit below its highest. In the top byte of any of the cache's
types that bit leads the exponent, so the number is below 2. K keeps the bits that were given up.
"""

import torch
from torch import Tensor

_TAKEN_BITS = 0x40404040
_PLANES = 7  # The bits that so many words give up fit into one, each shifted by one more place.
WORD_BYTES = 4


def capacity(page_words: int) -> int:
    """How many words of a state a block holds, whose K and V each have `page_words`."""
    plane_words = page_words // _PLANES
    return _PLANES * plane_words + page_words - plane_words


def to_pages(words: Tensor, page_words: int) -> tuple[Tensor, Tensor]:
    """Turn int32 [layers, capacity] into K and V, each of [layers, page_words]."""
    plane_words = page_words // _PLANES
    value_words = _PLANES * plane_words
    in_value = words[:, :value_words]
    planes = (in_value & _TAKEN_BITS).split(plane_words, 1)
    taken = planes[0]
    for shift in range(1, _PLANES):
        taken = taken | (planes[shift] >> shift)
    key = torch.cat([taken, words[:, value_words:]], 1)
    return key, padded(in_value & ~_TAKEN_BITS, page_words)


def from_pages(key: Tensor, value: Tensor) -> Tensor:
    """Give the words that `to_pages` was given."""
    plane_words = key.shape[1] // _PLANES
    taken = key[:, :plane_words]
    planes = [(taken & (_TAKEN_BITS >> shift)) * 2**shift for shift in range(_PLANES)]
    in_value = value[:, : _PLANES * plane_words] | torch.cat(planes, 1)
    return torch.cat([in_value, key[:, plane_words:]], 1)


def padded(words: Tensor, count: int) -> Tensor:
    """Fill each row up with zeros."""
    missing = count - words.shape[1]
    if missing == 0:
        return words
    return torch.cat([words, words.new_zeros(len(words), missing)], 1)
