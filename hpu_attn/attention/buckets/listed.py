"""Our own bucket file: JSON that lists each bucket's exact shape, shared blocks included."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from hpu_attn.attention.buckets.ranges import check_count
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Shape
from hpu_attn.config import strict_json
from hpu_attn.config.fields import Count, Positive, check_version, convert

FORMAT_VERSION = 2  # Version 1 has only "decode" and "prompt".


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
    packed: bool = False

    def __post_init__(self) -> None:
        if self.packed and (self.rows > 1 or self.gathered or self.shared):
            raise ValueError("If it is packed, it has one row and no gathered or shared blocks")
        if sum(map(bool, (self.context, self.gathered, self.shared))) > 1:
            raise ValueError("It may have only one of context, gathered and shared")
        if self.shared and self.queries > 1:
            raise ValueError("With shared blocks, a row has one query")

    def shape(self) -> Shape:
        if self.gathered or self.shared:
            return DecodeShape(self.rows, 0, self.gathered, self.queries, self.shared)
        return PrefillShape(self.rows, self.queries, self.context, self.packed)


class _Mixed(msgspec.Struct, forbid_unknown_fields=True):
    tokens: Positive
    decode: _Decode | None = None
    prompt: _Prompt | None = None

    def __post_init__(self) -> None:
        if not (self.decode or self.prompt):
            raise ValueError("It needs a decode or a prompt")
        if self.prompt and self.prompt.gathered:
            raise ValueError("Its prompt cannot have gathered blocks")

    def shape(self) -> PassShape:
        parts = [part.shape() for part in (self.decode, self.prompt) if part]
        return PassShape(self.tokens, tuple(parts))


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format_version: int
    block_size: Positive
    decode: list[_Decode]
    prompt: list[_Prompt]
    mixed: list[_Mixed] = []
    cut: list[Positive] = []
    cut_decode: list[_Decode] = []


class Listed(NamedTuple):
    """The buckets that a file lists."""

    block_size: int
    buckets: Buckets

    @classmethod
    def parse(cls, content: bytes) -> "Listed":
        """An error's message continues "File x: ..."."""
        document = strict_json.load(content)
        check_version(document, FORMAT_VERSION)
        file = convert(document, _File)
        buckets = Buckets(
            decode=[bucket.shape() for bucket in file.decode],
            mixed=[bucket.shape() for bucket in file.mixed],
            cut=[PassShape(tokens) for tokens in file.cut],
            decode_parts=[bucket.shape() for bucket in file.cut_decode],
            prompt_parts=[bucket.shape() for bucket in file.prompt],
        )
        check_count(sum(map(len, buckets)), "it lists")
        return cls(file.block_size, buckets)

    def text(self) -> str:
        """The file's text, with one bucket on each line."""
        buckets = self.buckets
        mixed = sorted(buckets.mixed, key=lambda shape: (shape.tokens, str(shape)))
        values = {
            "format_version": FORMAT_VERSION,
            "block_size": self.block_size,
            "decode": _lines(_in_order(buckets.decode)),
            "mixed": _lines([sizes_of_pass(shape) for shape in mixed]),
            "cut": json.dumps(sorted(shape.tokens for shape in buckets.cut)),
            "cut_decode": _lines(_in_order(buckets.decode_parts)),
            "prompt": _lines(_in_order(buckets.prompt_parts)),
        }
        return "{\n" + ",\n".join(f'  "{key}": {value}' for key, value in values.items()) + "\n}\n"


def sizes_of(shape: Shape) -> dict[str, int]:
    keys = ("rows", "sliced", "gathered", "queries", "context", "shared", "packed")
    return {key: getattr(shape, key) for key in keys if getattr(shape, key, 0)}


def sizes_of_pass(shape: PassShape) -> dict[str, object]:
    sizes: dict[str, object] = {"tokens": shape.tokens}
    if shape.decode:
        sizes["decode"] = sizes_of(shape.decode)
    if shape.prompt:
        sizes["prompt"] = sizes_of(shape.prompt)
    return sizes


def _in_order(shapes: Sequence[Shape]) -> list[dict[str, int]]:
    """Buckets with the same keys stand together, the smallest first."""
    buckets = [sizes_of(shape) for shape in shapes]
    return sorted(buckets, key=lambda bucket: (sorted(bucket), list(bucket.values())))


def _lines(buckets: Sequence[object]) -> str:
    return "[" + ",".join(f"\n    {json.dumps(bucket)}" for bucket in buckets) + "\n  ]"
