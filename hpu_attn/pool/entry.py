"""The stored form of one rank's block of K and V, or of its recurrent states after a block.

The work is NumPy's, since it runs beside the model: torch would start threads of its own.
"""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import FLOATS, FP8
from hpu_attn.pool.header import KV_FORMAT, STATE_FORMAT, EntryError, opened, sealed
from hpu_attn.pool.store import Data

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (*FLOATS, FP8)}
_AXES_OF_A_BLOCK = 5
_MISFIT = "was written for another key, type or shape"


class StateTensor(NamedTuple):
    """One of the tensors that make up a layer's recurrent state."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def encode(key: str, block: Tensor) -> bytearray:
    """`block` is one of `Staging`'s, or some of its layers, contiguous and on the host."""
    return sealed(KV_FORMAT, _header(key, block), _bytes_of(block).data)


def decode(key: str, entry: Data, block: Tensor, kv_lora_rank: int | None = None) -> None:
    """Fill `block`. The entry has no say in sizes or types: they are only compared with ours."""
    version, header, numbers = opened(entry)
    if version != KV_FORMAT or header != _header(key, block) or len(numbers) != block.nbytes:
        raise EntryError(_MISFIT)
    _check_values(numbers, block.dtype, [*block.shape], kv_lora_rank)
    _bytes_of(block)[:] = np.frombuffer(numbers, np.uint8)


def encode_states(key: str, states: Tensor, tensors: Sequence[StateTensor]) -> bytearray:
    """`states` has a row of bytes for each layer, in which its `tensors` lie end to end."""
    return sealed(STATE_FORMAT, _state_header(key, states, tensors), _bytes_of(states).data)


def decode_states(key: str, entry: Data, states: Tensor, tensors: Sequence[StateTensor]) -> None:
    """Fill `states`, which is as for `encode_states`."""
    _, header, numbers = opened(entry)
    if header != _state_header(key, states, tensors) or len(numbers) != states.nbytes:
        raise EntryError(_MISFIT)
    _check_states(numbers, tensors)
    _bytes_of(states)[:] = np.frombuffer(numbers, np.uint8)


def verify(key: str | None, entry: Data) -> None:
    """All that `decode` checks and that needs no model. That leaves out the values of latents."""
    version, header, numbers = opened(entry)
    if header["key"] != key:
        raise EntryError(_MISFIT)
    if version == STATE_FORMAT:
        _verify_states(header, numbers)
    else:
        _verify_block(header, numbers)


def _verify_block(header: dict[str, Any], numbers: memoryview) -> None:
    dtype = _DTYPES.get(str(header["dtype"]))
    shape = header["shape"]
    if not (dtype and _is_a_shape(shape) and len(shape) == _AXES_OF_A_BLOCK):
        raise EntryError(_MISFIT)
    if len(numbers) != prod(shape) * dtype.itemsize:
        raise EntryError(_MISFIT)
    if shape[1] == 2:
        _check_values(numbers, dtype, shape, None)


def _verify_states(header: dict[str, Any], numbers: memoryview) -> None:
    names = header["dtype"]
    shapes = header["shape"]
    if not (isinstance(names, list) and isinstance(shapes, list) and len(names) == len(shapes)):
        raise EntryError(_MISFIT)
    tensors = []
    for name, shape in zip(names, shapes, strict=True):
        dtype = _DTYPES.get(str(name))
        if not (dtype and _is_a_shape(shape)):
            raise EntryError(_MISFIT)
        tensors.append(StateTensor(dtype, tuple(shape)))
    sizes = [header["layers"], sum(tensor.nbytes for tensor in tensors)]
    if not _is_a_shape(sizes) or len(numbers) != prod(sizes):
        raise EntryError(_MISFIT)
    _check_states(numbers, tensors)


def _is_a_shape(shape: object) -> bool:
    if not isinstance(shape, list):
        return False
    return all(type(size) is int and size > 0 for size in shape)


def _check_values(
    numbers: memoryview, dtype: torch.dtype, shape: list[int], kv_lora_rank: int | None
) -> None:
    """Kernels multiply masked values by zero, so one NaN there would reach other requests."""
    values = np.frombuffer(numbers, f"<u{dtype.itemsize}").reshape(shape)[:, -1, ..., :kv_lora_rank]
    _check_finite(values, dtype)


def _check_states(numbers: memoryview, tensors: Sequence[StateTensor]) -> None:
    """A state that is not finite would spoil every later request with its prefix."""
    start = 0
    while start < len(numbers):
        for tensor in tensors:
            stored = numbers[start : start + tensor.nbytes]
            _check_finite(np.frombuffer(stored, f"<u{tensor.dtype.itemsize}"), tensor.dtype)
            start += tensor.nbytes


def _check_finite(bits: np.ndarray, dtype: torch.dtype) -> None:
    # Without its sign, a float that is not finite has higher bits than any that is.
    if (bits & (2 ** (8 * dtype.itemsize - 1) - 1)).max() > _bits_of_the_largest(dtype):
        raise EntryError("holds values that are not finite")


@cache
def _bits_of_the_largest(dtype: torch.dtype) -> int:
    largest = torch.tensor([torch.finfo(dtype).max], dtype=torch.float64, device="cpu").to(dtype)
    return int.from_bytes(_bytes_of(largest).tobytes(), "little")


def _header(key: str, block: Tensor) -> dict[str, object]:
    return {"key": key, "dtype": _name_of(block.dtype), "shape": [*block.shape]}


def _state_header(key: str, states: Tensor, tensors: Sequence[StateTensor]) -> dict[str, object]:
    return {
        "key": key,
        "dtype": [_name_of(tensor.dtype) for tensor in tensors],
        "shape": [list(tensor.shape) for tensor in tensors],
        "layers": len(states),
    }


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _bytes_of(block: Tensor) -> np.ndarray:
    return block.view(-1).view(torch.uint8).numpy()
