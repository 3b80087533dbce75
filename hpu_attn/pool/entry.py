"""The stored form of one block of one rank.

The work is NumPy's, since it runs beside the model: torch would start threads of its own.
"""

from functools import cache
from math import prod

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import FLOATS, FP8
from hpu_attn.pool.header import EntryError, opened, sealed
from hpu_attn.pool.store import Data

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (*FLOATS, FP8)}
_MISFIT = "was written for another key, type or shape"


def encode(key: str, block: Tensor) -> bytearray:
    """`block` is one of `Staging`'s, or some of its layers, contiguous and on the host."""
    return sealed(_header(key, block), _bytes_of(block).data)


def decode(key: str, entry: Data, block: Tensor, kv_lora_rank: int | None = None) -> None:
    """Fill `block`. The entry has no say in sizes or types: they are only compared with ours."""
    header, numbers = opened(entry)
    if header != _header(key, block) or len(numbers) != block.nbytes:
        raise EntryError(_MISFIT)
    _check_values(numbers, block.dtype, [*block.shape], kv_lora_rank)
    _bytes_of(block)[:] = np.frombuffer(numbers, np.uint8)


def verify(key: str | None, entry: Data) -> None:
    """All that `decode` checks and that needs no model. That leaves out the values of latents."""
    header, numbers = opened(entry)
    dtype = _DTYPES.get(str(header["dtype"]))
    shape = header["shape"]
    if not (dtype and _is_a_shape(shape) and header["key"] == key):
        raise EntryError(_MISFIT)
    if len(numbers) != prod(shape) * dtype.itemsize:
        raise EntryError(_MISFIT)
    if shape[1] == 2:
        _check_values(numbers, dtype, shape, None)


def _is_a_shape(shape: object) -> bool:
    """A block has five axes."""
    if not isinstance(shape, list) or len(shape) != 5:
        return False
    return all(type(size) is int and size > 0 for size in shape)


def _check_values(
    numbers: memoryview, dtype: torch.dtype, shape: list[int], kv_lora_rank: int | None
) -> None:
    """Kernels multiply masked values by zero, so one NaN there would reach other requests."""
    values = np.frombuffer(numbers, f"<u{dtype.itemsize}").reshape(shape)[:, -1, ..., :kv_lora_rank]
    # Without its sign, a float that is not finite has higher bits than any that is.
    if (values & (2 ** (8 * dtype.itemsize - 1) - 1)).max() > _bits_of_the_largest(dtype):
        raise EntryError("holds values that are not finite")


@cache
def _bits_of_the_largest(dtype: torch.dtype) -> int:
    largest = torch.tensor([torch.finfo(dtype).max], dtype=torch.float64, device="cpu").to(dtype)
    return int.from_bytes(_bytes_of(largest).tobytes(), "little")


def _header(key: str, block: Tensor) -> dict[str, object]:
    return {"key": key, "dtype": str(block.dtype).removeprefix("torch."), "shape": [*block.shape]}


def _bytes_of(block: Tensor) -> np.ndarray:
    return block.view(-1).view(torch.uint8).numpy()
