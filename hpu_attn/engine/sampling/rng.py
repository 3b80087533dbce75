"""A counter-based random generator in which no value reaches 2**31.

It has the rounds of Philox, on two words of 15 bits. A Gaudi has shifts, xor and multiplication
for int32, but its bridge does not say whether an overflow wraps, or how a negative number shifts.
"""

from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ROUNDS = 10
_WORD_BITS = 15
_WORD_MASK = (1 << _WORD_BITS) - 1
_MULTIPLIER = 0x6929  # the top 15 bits of 0xD2511F53, which Philox uses, made odd
_FRACTION_BITS = 23  # With the added half, a float32 holds these exactly.


def derive_seed(engine_seed: int, admission: int) -> int:
    """The seed of the request that is the engine's `admission`-th without one."""
    return int.from_bytes(blake2b(f"{engine_seed} {admission}".encode()).digest()[:8], "little")


def round_keys(seed: int) -> NDArray[np.int32]:
    """The keys are a hash of the seed, so that neighbouring seeds give unrelated streams."""
    digest = blake2b((seed % 2**64).to_bytes(8, "little"), digest_size=2 * ROUNDS).digest()
    return np.frombuffer(digest, "<u2").astype(np.int32) & _WORD_MASK


def uniform(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """Give [rows, count] numbers strictly between 0 and 1, for a count of at most 2**15.

    Each depends only on its row's keys [rows, ROUNDS], its row's position [rows, 1] and its column.
    """
    keys = keys ^ torch.bitwise_right_shift(positions, _WORD_BITS)
    left = torch.arange(count, dtype=torch.int32, device=keys.device).unsqueeze(0)
    right = positions & _WORD_MASK
    for key in keys.split(1, dim=1):
        product = left * _MULTIPLIER
        left = torch.bitwise_right_shift(product, _WORD_BITS) ^ key ^ right
        right = product & _WORD_MASK
    extra_bits = _FRACTION_BITS - _WORD_BITS
    fraction = left * 2**extra_bits + torch.bitwise_right_shift(right, _WORD_BITS - extra_bits)
    return (fraction.float() + 0.5) * 2.0**-_FRACTION_BITS
