import struct
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn.attention.cache.layout import FLOATS, FP8
from hpu_attn.pool.entry import decode, encode, verify
from hpu_attn.pool.header import EntryError

# Never regenerate this file: it stands for the entries that users have stored.
FORMAT_1 = (Path(__file__).parent / "format1.kv").read_bytes()
KEY = "hpu_attn:fixture:0:0:all:00"
BLOCK = torch.arange(-16, 16).bfloat16().view(2, 2, 4, 1, 2)


def decoded(entry, key=KEY, like=BLOCK):
    block = torch.zeros_like(like)
    decode(key, entry, block)
    return block


def with_header(header, payload=FORMAT_1[-64:]):
    body = struct.pack("<I", len(header)) + header + payload
    return b"HPUATTKV" + struct.pack("<II", 1, zlib.crc32(body)) + body


def test_format_1_is_read_and_written():
    assert torch.equal(decoded(FORMAT_1), BLOCK)
    assert encode(KEY, BLOCK) == FORMAT_1
    verify(KEY, FORMAT_1)


def test_unknown_header_fields_are_ignored():
    header = FORMAT_1[20:-64].replace(b"{", b'{"later": 1, ')
    assert torch.equal(decoded(with_header(header)), BLOCK)


@given(
    st.text(), st.sampled_from([*FLOATS, FP8]), st.lists(st.integers(1, 5), min_size=4, max_size=4)
)
def test_blocks_come_back_bit_for_bit(key, dtype, sizes):
    block = torch.randn(sizes[0], 2, *sizes[1:], generator=torch.Generator().manual_seed(0))
    block[0, 0, 0] = torch.nan  # as the cache marks a token that was not finite
    block = block.to(dtype)
    back = decoded(encode(key, block), key, block)
    assert torch.equal(back.view(torch.uint8), block.view(torch.uint8))


def test_every_truncation_and_every_flipped_bit_is_caught():
    damaged = [FORMAT_1[:length] for length in range(len(FORMAT_1))] + [FORMAT_1 + b"\0"]
    for bit in range(8 * len(FORMAT_1)):
        damaged.append(bytearray(FORMAT_1))
        damaged[-1][bit // 8] ^= 1 << bit % 8
    for entry in damaged:
        with pytest.raises(EntryError):
            decoded(entry)
        with pytest.raises(EntryError):
            verify(KEY, entry)
