"""The stored form of one block of one rank. docs/kv-pool.md specifies it.

Every later release must read format 1: a change of layout takes a new version and a new branch in
`decode`.
"""

import json
import struct
import zlib

import numpy as np
import torch
from torch import Tensor

from hpu_attn.pool.store import Data

_MAGIC, _VERSION = b"HPUATTKV", 1
_PREFIX = struct.Struct("<8sIII")  # magic, version, checksum, length of the header
_CHECKED_FROM = 16
_ALIGNMENT = 64
_LONGEST_HEADER = 65536  # bytes


class EntryError(Exception):
    """An entry that cannot be used. The message continues "An entry ..."."""


def encode(key: str, block: Tensor) -> bytearray:
    """`block` is one of `Staging`'s, or some of its layers, contiguous and on the host."""
    header = json.dumps(_header(key, block)).encode()
    header += b" " * (-(_PREFIX.size + len(header)) % _ALIGNMENT)
    entry = bytearray(_PREFIX.pack(_MAGIC, _VERSION, 0, len(header)) + header)
    entry += _bytes_of(block).data
    checksum = zlib.crc32(memoryview(entry)[_CHECKED_FROM:])
    _PREFIX.pack_into(entry, 0, _MAGIC, _VERSION, checksum, len(header))
    return entry


def decode(key: str, entry: Data, block: Tensor, kv_lora_rank: int | None = None) -> None:
    """Fill `block`. The entry has no say in sizes or types: they are only compared with ours."""
    if len(entry) < _PREFIX.size or not entry.startswith(_MAGIC):
        raise EntryError("is truncated or is not ours")
    _, version, checksum, length = _PREFIX.unpack_from(entry)
    if version != _VERSION:
        raise EntryError(f"has format {version}, and this release reads only {_VERSION}")
    if zlib.crc32(memoryview(entry)[_CHECKED_FROM:]) != checksum:
        raise EntryError("fails its checksum")
    if length > _LONGEST_HEADER:
        raise EntryError(f"has a malformed header, of more than {_LONGEST_HEADER} bytes")
    start = _PREFIX.size + length
    try:
        header = json.loads(entry[_PREFIX.size : start])
        fits = all(header[name] == value for name, value in _header(key, block).items())
    except (ValueError, KeyError, TypeError, RecursionError):
        raise EntryError("has a malformed header") from None
    if not fits or len(entry) - start != block.nbytes:
        raise EntryError("was written for another key, type or shape")
    _bytes_of(block)[:] = np.frombuffer(entry, np.uint8, offset=start)
    # Kernels multiply masked values by zero, so one NaN there would reach other requests.
    values = block[:, -1, ..., :kv_lora_rank]
    values = values.bfloat16() if block.itemsize == 1 else values
    if not (values.amin().isfinite() and values.amax().isfinite()):
        raise EntryError("holds values that are not finite")


def _header(key: str, block: Tensor) -> dict[str, object]:
    return {"key": key, "dtype": str(block.dtype).removeprefix("torch."), "shape": [*block.shape]}


def _bytes_of(block: Tensor) -> np.ndarray:
    return block.view(-1).view(torch.uint8).numpy()
