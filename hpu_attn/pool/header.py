"""What stands before an entry's numbers. docs/kv-pool.md specifies it.

Every later release must read each of these formats: a change of layout takes a new one.
"""

import json
import struct
import zlib
from typing import Any, BinaryIO, NamedTuple

from hpu_attn.pool.store import Data

_MAGIC = b"HPUATTKV"
KV_FORMAT = 1
STATE_FORMAT = 2
_FIELDS = {KV_FORMAT: ("key", "dtype", "shape"), STATE_FORMAT: ("key", "dtype", "shape", "layers")}
_PREFIX = struct.Struct("<8sIII")  # magic, version, checksum, length of the header
_CHECKED_FROM = 16
_ALIGNMENT = 64
_LONGEST_HEADER = 65536  # bytes


class EntryError(Exception):
    """An entry that cannot be used. The message continues "An entry ..."."""


class LaterFormatError(EntryError):
    """The entry may be sound for the release that wrote it."""


class Opened(NamedTuple):
    format: int
    header: dict[str, Any]
    numbers: memoryview


def sealed(version: int, header: dict[str, Any], numbers: memoryview) -> bytearray:
    text = json.dumps(header).encode()
    text += b" " * (-(_PREFIX.size + len(text)) % _ALIGNMENT)
    entry = bytearray(_PREFIX.pack(_MAGIC, version, 0, len(text)) + text)
    entry += numbers
    checksum = zlib.crc32(memoryview(entry)[_CHECKED_FROM:])
    _PREFIX.pack_into(entry, 0, _MAGIC, version, checksum, len(text))
    return entry


def opened(entry: Data) -> Opened:
    """Take apart an entry whose checksum is right."""
    if len(entry) < _PREFIX.size or not entry.startswith(_MAGIC):
        raise EntryError("is truncated or is not ours")
    _, version, checksum, length = _PREFIX.unpack_from(entry)
    if version not in _FIELDS:
        kind = LaterFormatError if version > max(_FIELDS) else EntryError
        raise kind(f"has format {version}, and this release reads only 1 to {max(_FIELDS)}")
    if zlib.crc32(memoryview(entry)[_CHECKED_FROM:]) != checksum:
        raise EntryError("fails its checksum")
    if length > _LONGEST_HEADER:
        raise EntryError(f"has a malformed header, of more than {_LONGEST_HEADER} bytes")
    start = _PREFIX.size + length
    header = _parsed(entry[_PREFIX.size : start], _FIELDS[version])
    return Opened(version, header, memoryview(entry)[start:])


def key_in(file: BinaryIO) -> str | None:
    """Reads the header alone, and so checks nothing."""
    try:
        *_, length = _PREFIX.unpack(file.read(_PREFIX.size))
        key = _parsed(file.read(min(length, _LONGEST_HEADER)), _FIELDS[KV_FORMAT])["key"]
    except (struct.error, EntryError):
        return None
    return key if isinstance(key, str) else None


def _parsed(text: Data, fields: tuple[str, ...]) -> dict[str, Any]:
    try:
        header = json.loads(text)
        return {name: header[name] for name in fields}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise EntryError("has a malformed header") from None
