"""Finds the shapes that can hold a decode's entries on one path."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.planning.decode import CONTIGUOUS, DecodeShape
from hpu_attn.attention.planning.decode_costs import DecodeCosts
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.config.errors import InputError


class DecodePass(NamedTuple):
    """Some entries, and a shape that they fit."""

    entries: Entries
    shape: DecodeShape


def exact_passes(entries: Entries, path: str, costs: DecodeCosts) -> Iterator[DecodePass]:
    """Yield the ways to run `entries` without padding: as they are, and with shared blocks."""
    contiguous = path == CONTIGUOUS
    yield DecodePass(entries, entries.exact_shape(contiguous))
    if entries.repeats_a_block:
        sharing = costs.share_where_cheaper(entries)
        if sharing.num_shared:
            yield DecodePass(sharing, sharing.exact_shape(contiguous))


class DecodeBuckets:
    """The warmed shapes of decodes, which must be given with the cheapest first."""

    def __init__(self, shapes: Sequence[DecodeShape]) -> None:
        self.query_widths = sorted({shape.queries for shape in shapes})
        self.any_slices = any(shape.sliced for shape in shapes)
        # By path and queries to a row, and then by the number of shared blocks, in rising order.
        self._shapes: dict[tuple[str, int], dict[int, list[DecodeShape]]] = {}
        for shape in sorted(shapes, key=lambda shape: shape.shared):
            by_shared = self._shapes.setdefault((shape.path, shape.queries), {})
            by_shared.setdefault(shape.shared, []).append(shape)

    def serves(self, path: str, queries: int) -> bool:
        """Whether this path has a bucket without shared blocks for rows of so many queries."""
        return 0 in self._shapes.get((path, queries), {})

    def single_passes(self, entries: Entries, path: str) -> Iterator[DecodePass]:
        """Yield the cheapest bucket that holds all `entries`, for each number of shared blocks."""
        shape = self._cheapest_unshared(entries, path)
        if shape is not None:
            yield DecodePass(entries, shape)
        if not entries.repeats_a_block:
            return

        sharing = None
        for num_shared, shapes in self._shapes.get((path, entries.queries), {}).items():
            if num_shared == 0:
                continue
            # A bucket reads its shared blocks even if they are padding, so two readers are enough.
            if sharing is None or sharing.num_shared < np.count_nonzero(entries.readers > 1):
                sharing = entries.share_most_read(num_shared, min_readers=2)
            if sharing.num_shared == 0:
                return
            shape = _first_that_fits(sharing, shapes)
            if shape is not None:
                yield DecodePass(sharing, shape)

    def split(self, entries: Entries, path: str) -> list[DecodePass]:
        """Cut off the longest run of rows that has a bucket, until the rest has one."""
        passes = []
        shape = self._cheapest_unshared(entries, path)
        while shape is None:
            num_rows = self._most_rows_in_a_bucket(entries, path)
            passes += self.split(entries.take(0, num_rows), path)
            entries = entries.take(num_rows, entries.num_rows)
            shape = self._cheapest_unshared(entries, path)
        passes.append(DecodePass(entries, shape))
        return passes

    def _most_rows_in_a_bucket(self, entries: Entries, path: str) -> int:
        def is_too_many(num_rows: int) -> bool:
            return self._cheapest_unshared(entries.take(0, num_rows), path) is None

        num_rows = bisect_left(range(1, entries.num_rows), True, key=is_too_many)
        if num_rows == 0:
            raise InputError(
                f"Sequence {entries.rows.sequences[0]} reads more blocks than any bucket "
                "holds. Warm up with a larger max_model_len."
            )
        return num_rows

    def _cheapest_unshared(self, entries: Entries, path: str) -> DecodeShape | None:
        shapes = self._shapes.get((path, entries.queries), {}).get(0, [])
        if path == CONTIGUOUS and not entries.repeats_a_block:
            # This path gathers only for the second reader of a block.
            shapes = [shape for shape in shapes if not shape.gathered]
        return _first_that_fits(entries, shapes)


def _first_that_fits(entries: Entries, shapes: list[DecodeShape]) -> DecodeShape | None:
    return next(filter(entries.fits, shapes), None)
