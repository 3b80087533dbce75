"""Our own bucket file: JSON that lists each bucket's exact shape, shared blocks included."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, NamedTuple

import msgspec

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.ranges import check_count
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import Shape
from hpu_attn.config import strict_json
from hpu_attn.config.errors import InputError

FORMAT_VERSION = 1

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class _Decode(msgspec.Struct, forbid_unknown_fields=True):
    rows: _Positive
    sliced: _Count = 0
    gathered: _Count = 0
    queries: _Positive = 1
    shared: _Count = 0

    def __post_init__(self) -> None:
        if not (self.sliced or self.gathered):
            raise ValueError("It needs sliced or gathered blocks")


class _Prompt(msgspec.Struct, forbid_unknown_fields=True):
    rows: _Positive
    queries: _Positive = 1
    context: _Count = 0
    gathered: _Count = 0
    shared: _Count = 0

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
    block_size: _Positive
    decode: list[_Decode]
    prompt: list[_Prompt]


class Listed(NamedTuple):
    block_size: int
    decode: Sequence[DecodeShape]
    prompt: Sequence[Shape]

    @classmethod
    def parse(cls, content: bytes) -> "Listed":
        """An error's message continues "File x: ..."."""
        document = strict_json.convert(strict_json.load(content), dict)
        if (version := document.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(
                f"its format_version is {version!r:.20}, and this release reads {FORMAT_VERSION}."
            )
        file = strict_json.convert(document, _File)
        check_count(len(file.decode) + len(file.prompt), "it lists")
        decode = [DecodeShape(*msgspec.structs.astuple(bucket)) for bucket in file.decode]
        return cls(file.block_size, decode, [bucket.shape() for bucket in file.prompt])

    def text(self) -> str:
        """With one bucket on each line."""

        def lines(shapes: Sequence[Shape]) -> str:
            buckets = ({k: n for k, n in asdict(shape).items() if n} for shape in shapes)
            ordered = sorted(buckets, key=lambda bucket: (sorted(bucket), *bucket.values()))
            return ",".join(f"\n    {json.dumps(bucket)}" for bucket in ordered)

        return (
            f'{{\n  "format_version": {FORMAT_VERSION},\n  "block_size": {self.block_size},\n'
            f'  "decode": [{lines(self.decode)}\n  ],\n'
            f'  "prompt": [{lines(self.prompt)}\n  ]\n}}\n'
        )


def decode_within(limits: Limits, shape: DecodeShape) -> DecodeShape:
    """Cut down to the engine's limits."""
    rows = min(shape.rows, limits.in_rows(shape.queries).decode_tokens)
    sliced, shared = (min(x, limits.num_blocks) for x in (shape.sliced, shape.shared))
    gathered = min(shape.gathered, limits.decode_blocks(rows), limits.num_blocks - sliced)
    return DecodeShape(rows, sliced, gathered, shape.queries, shared)


def prompt_within(limits: Limits, shape: Shape) -> Shape:
    """Cut down to the engine's limits."""
    queries = min(shape.queries, limits.longest_chunk)
    rows = min(shape.rows, ceil_div(limits.max_num_batched_tokens, queries))
    if isinstance(shape, PrefillShape):
        context = min(shape.context, limits.longest_sequence - 1)
        return PrefillShape(min(rows, limits.max_num_seqs), queries, context)
    gathered, shared = (min(x, limits.num_blocks) for x in (shape.gathered, shape.shared))
    return DecodeShape(rows, 0, gathered, queries, shared)
