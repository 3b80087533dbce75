"""Finds the shapes that can hold a decode's entries on one path."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpu_attn.attention.planning.decode import CONTIGUOUS, DecodeShape
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.step_time import StepTime


class DecodePart(NamedTuple):
    """Some entries, and a shape that they fit."""

    entries: Entries
    shape: DecodeShape


def exact_parts(entries: Entries, path: str, time: StepTime) -> Iterator[DecodePart]:
    """Yield the ways to run `entries` without padding: as they are, and with shared blocks."""
    contiguous = path == CONTIGUOUS
    yield DecodePart(entries, entries.exact_shape(contiguous))
    if entries.repeats_a_block:
        sharing = shared_where_cheaper(entries, time)
        if sharing.num_shared:
            yield DecodePart(sharing, sharing.exact_shape(contiguous))


def shared_where_cheaper(entries: Entries, time: StepTime) -> Entries:
    """Share every block that has enough readers to pay for it."""
    tokens = entries.num_rows * entries.queries
    min_readers = time.widest.least_readers(tokens, entries.queries)
    return entries.share_most_read(len(entries.blocks), min_readers)


def in_bucket(entries: Entries, shape: DecodeShape) -> DecodePart | None:
    """Lay the entries out for this bucket, if it holds them."""
    if shape.rows < entries.num_rows or shape.blocks < entries.num_distinct:
        return None
    if entries.repeats_a_block:
        if 0 < shape.shared < entries.longest_prefix:  # It is read once in whole, or not at all.
            return None
        entries = entries.sharing(shape.shared)
    elif shape.sliced and shape.gathered:  # This path gathers only for a block's second reader.
        return None
    return DecodePart(entries, shape) if entries.fits(shape) else None


class DecodeBuckets:
    """Warmed shapes of decodes, which must be given with the cheapest first."""

    def __init__(self, shapes: Sequence[DecodeShape]) -> None:
        self.query_widths = sorted({shape.queries for shape in shapes})
        self.any_slices = any(shape.sliced for shape in shapes)
        self._shapes: dict[tuple[str, int], list[DecodeShape]] = {}  # by path and queries to a row
        for shape in shapes:
            self._shapes.setdefault((shape.path, shape.queries), []).append(shape)

    def cheapest(
        self, entries: Entries, path: str, most_tokens: float = float("inf")
    ) -> DecodePart | None:
        """Find the cheapest bucket of at most `most_tokens` that holds all `entries`."""
        for shape in self._shapes.get((path, entries.queries), []):
            # Shared blocks take many more operators, which a step without any should not pay for.
            if shape.tokens > most_tokens or (shape.shared and not entries.repeats_a_block):
                continue
            if part := in_bucket(entries, shape):
                return part
        return None

    def split(self, entries: Entries, path: str) -> list[DecodePart] | None:
        """Cut off the longest run of rows that has a bucket, until the rest has one.

        The result is None if some row has none even by itself.
        """
        parts = []
        while (last := self.cheapest(entries, path)) is None:
            num_rows = self._most_rows_in_a_bucket(entries, path)
            first = self.split(entries.take(0, num_rows), path) if num_rows else None
            if first is None:
                return None
            parts += first
            entries = entries.take(num_rows, entries.num_rows)
        return [*parts, last]

    def _most_rows_in_a_bucket(self, entries: Entries, path: str) -> int:
        def is_too_many(num_rows: int) -> bool:
            return self.cheapest(entries.take(0, num_rows), path) is None

        return bisect_left(range(1, entries.num_rows), True, key=is_too_many)
