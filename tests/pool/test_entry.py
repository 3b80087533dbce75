import json
import struct
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn.cache.layout import FLOATS, FP8
from hpu_attn.pool.entry import EntryError, decode, encode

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


@pytest.mark.parametrize(
    ("entry", "arguments", "cause"),
    [
        (FORMAT_1[:8] + b"\2" + FORMAT_1[9:], {}, "has format 2"),
        (FORMAT_1, {"key": "another"}, "another key"),
        (FORMAT_1, {"like": BLOCK.half()}, "another key, type"),
        (FORMAT_1, {"like": BLOCK.view(2, 2, 4, 2, 1)}, "or shape"),
        (with_header(FORMAT_1[20:-64], b"short"), {}, "or shape"),
        *((with_header(h), {}, "malformed") for h in (b"", b"[]", b"{}", b"\xff", b"[" * 10**4)),
        (with_header(FORMAT_1[20:-64].ljust(65537)), {}, "of more than 65536 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sound_entries_that_do_not_fit_are_refused(entry, arguments, cause):
    with pytest.raises(EntryError, match=cause):
        decoded(entry, **arguments)


@pytest.mark.parametrize(
    ("dtype", "value"), [(FP8, torch.nan), (torch.float32, torch.inf), (torch.half, -torch.inf)]
)
def test_values_must_be_finite(dtype, value):
    block = BLOCK.float()
    block[1, 1, 2] = value
    with pytest.raises(EntryError, match="not finite"):
        decoded(encode(KEY, block.to(dtype)), like=block.to(dtype))


HEADER = json.loads(FORMAT_1[20:-64])
VALUES = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists)
HEADERS = st.one_of(
    st.binary(max_size=30),
    VALUES.map(lambda value: json.dumps(value).encode()),
    st.dictionaries(st.sampled_from([*HEADER, "later"]), VALUES, max_size=1).map(
        lambda changes: json.dumps(HEADER | changes).encode()
    ),
)


@given(HEADERS, st.sampled_from([0, 0, 0, -1, 1, 64, 2**31]))
def test_any_header_under_a_right_checksum_is_refused_or_gives_the_block(header, slip):
    body = struct.pack("<I", max(len(header) + slip, 0)) + header + FORMAT_1[-64:]
    entry = b"HPUATTKV" + struct.pack("<II", 1, zlib.crc32(body)) + body
    if slip == 0 and header.startswith(json.dumps(HEADER).encode()[:-1]):
        assert torch.equal(decoded(entry), BLOCK)
    else:
        with pytest.raises(EntryError):
            decoded(entry)
