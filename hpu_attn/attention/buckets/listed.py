"""Our own bucket file: JSON that lists each bucket's exact shape, shared blocks included."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from hpu_attn.attention.buckets.ranges import check_count
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import Shape
from hpu_attn.config import strict_json
from hpu_attn.config.fields import Count, Positive, check_version, convert

FORMAT_VERSION = 1


class _Decode(msgspec.Struct, forbid_unknown_fields=True):
    rows: Positive
    sliced: Count = 0
    gathered: Count = 0
    queries: Positive = 1
    shared: Count = 0

    def __post_init__(self) -> None:
        if not (self.sliced or self.gathered):
            raise ValueError("It needs sliced or gathered blocks")

    def shape(self) -> DecodeShape:
        return DecodeShape(self.rows, self.sliced, self.gathered, self.queries, self.shared)


class _Prompt(msgspec.Struct, forbid_unknown_fields=True):
    rows: Positive
    queries: Positive = 1
    context: Count = 0
    gathered: Count = 0
    shared: Count = 0

    def __post_init__(self) -> None:
        if sum(map(bool, (self.context, self.gathered, self.shared))) > 1:
            raise ValueError("It may have only one of context, gathered and shared")
        if self.shared and self.queries > 1:
            raise ValueError("With shared blocks, a row has one query")

    def shape(self) -> Shape:
        if self.gathered or self.shared:
            return DecodeShape(self.rows, 0, self.gathered, self.queries, self.shared)
        return PrefillShape(self.rows, self.queries, self.context)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format_version: int
    block_size: Positive
    decode: list[_Decode]
    prompt: list[_Prompt]


class Listed(NamedTuple):
    """The buckets that a file lists."""

    block_size: int
    decode: Sequence[DecodeShape]
    prompt: Sequence[Shape]

    @classmethod
    def parse(cls, content: bytes) -> "Listed":
        """An error's message continues "File x: ..."."""
        document = strict_json.load(content)
        check_version(document, FORMAT_VERSION)
        file = convert(document, _File)
        check_count(len(file.decode) + len(file.prompt), "it lists")
        decode = [bucket.shape() for bucket in file.decode]
        prompt = [bucket.shape() for bucket in file.prompt]
        return cls(file.block_size, decode, prompt)

    def text(self) -> str:
        """The file's text, with one bucket on each line."""
        return (
            f'{{\n  "format_version": {FORMAT_VERSION},\n  "block_size": {self.block_size},\n'
            f'  "decode": [{_lines(self.decode)}\n  ],\n'
            f'  "prompt": [{_lines(self.prompt)}\n  ]\n}}\n'
        )


def _lines(shapes: Sequence[Shape]) -> str:
    """Buckets with the same keys stand together, the smallest first."""
    buckets = [_sizes_of(shape) for shape in shapes]
    buckets.sort(key=lambda bucket: (sorted(bucket), list(bucket.values())))
    return ",".join(f"\n    {json.dumps(bucket)}" for bucket in buckets)


def _sizes_of(shape: Shape) -> dict[str, int]:
    keys = ("rows", "sliced", "gathered", "queries", "context", "shared")
    return {key: getattr(shape, key) for key in keys if getattr(shape, key, 0)}
