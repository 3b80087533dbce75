"""What each decode bucket would cost each sample, by the rules of `planning.paths`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.for_sharing import MOST_PAIRS
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch, Chunks, Ints
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.entries import Entries


class _Shapes(NamedTuple):
    """The fields of many decode shapes, as arrays."""

    rows: Ints
    sliced: Ints
    gathered: Ints
    queries: Ints
    shared: Ints

    @classmethod
    def of(cls, shapes: Sequence[DecodeShape]) -> "_Shapes":
        return cls._make(
            np.array([getattr(shape, name) for shape in shapes]) for name in cls._fields
        )


class _Need(NamedTuple):
    """What a sample needs of a bucket, when it is laid out in rows of some number of queries."""

    rows: int
    queries: int
    reads: int  # of a block by a row
    distinct: int  # blocks
    span: int
    saved: Ints  # [n]: the reads that are no entries if the n most read blocks are shared

    @classmethod
    def of(cls, batch: Batch, queries: int) -> "_Need":
        rows = Chunks.of(batch, np.arange(len(batch.seq_lens))).cut(queries)
        entries = Entries(batch, rows, queries)
        readers = entries.readers
        most_read_first = np.sort(readers[readers > 1])[::-1]
        return cls(
            rows=entries.num_rows,
            queries=queries,
            reads=len(entries.blocks),
            distinct=int(np.count_nonzero(readers)),
            span=len(readers),
            saved=np.append(0, most_read_first.cumsum()),
        )

    def exact_shapes(self, paths: set[str]) -> list[DecodeShape]:
        """For each path: with no block shared, and with all that have several readers."""
        shapes = []
        for shared in {0, len(self.saved) - 1}:
            entries = self.reads - int(self.saved[shared])
            repeats = entries - (self.distinct - shared)  # A slice serves one reader of a block.
            shapes.append(DecodeShape(self.rows, 0, max(entries, 1), self.queries, shared))
            shapes.append(DecodeShape(self.rows, self.span, repeats, self.queries, shared))
        return [shape for shape in shapes if shape.path in paths]

    def fits(self, shapes: _Shapes) -> np.ndarray:
        shared = np.minimum(shapes.shared, len(self.saved) - 1)
        in_slice = (self.distinct - shared) * (shapes.sliced >= self.span)
        gathered = self.reads - self.saved[shared] - in_slice
        fits = (shapes.rows >= self.rows) & (shapes.gathered >= gathered)
        if self.reads == self.distinct:  # Such a step takes no bucket that is meant for sharing.
            fits &= (shapes.shared == 0) & (shapes.sliced * shapes.gathered == 0)
        return fits & (shapes.queries == self.queries)


class Decodes:
    """The decodes of some steps, as a problem for `search`."""

    def __init__(
        self,
        limits: Limits,
        batches: Iterable[Batch],
        weights: np.ndarray,
        covering: Sequence[DecodeShape],
    ) -> None:
        """The `covering` buckets hold any step, in several passes if need be."""
        self._limits = limits
        self._weights = weights
        self._widths = sorted({shape.queries for shape in covering})
        self._needs: list[list[_Need]] = []  # for each step, one for each width that it may take
        self._exact: list[list[DecodeShape]] = []
        paths = {shape.path for shape in covering}
        for batch in batches:
            has_drafts = batch.query_lens.max() > 1
            widths = self._widths if has_drafts else self._widths[:1]
            needs = [_Need.of(batch, queries) for queries in widths]
            self._needs.append(needs)
            self._exact.append([shape for need in needs for shape in need.exact_shapes(paths)])
        self._exact_time = np.array([min(map(limits.time_of, shapes)) for shapes in self._exact])
        passes = np.array([needs[-1].reads // limits.num_blocks + 1 for needs in self._needs])
        self._time_when_split = passes * max(map(limits.time_of, covering))

    def exact(self) -> Iterator[DecodeShape]:
        return chain.from_iterable(self._exact)

    def usable(self, shape: DecodeShape) -> DecodeShape | None:
        wide_enough = (width for width in self._widths if width >= shape.queries)
        queries = next(wide_enough, self._widths[-1])
        shape = self._limits.cut_decode(replace(shape, queries=queries))
        pairs = shape.tokens * shape.shared * self._limits.block_size
        return shape if pairs <= MOST_PAIRS else None

    def losses(self, shapes: Sequence[DecodeShape]) -> np.ndarray:
        as_arrays = _Shapes.of(shapes)
        times = np.array([self._limits.time_of(shape) for shape in shapes])
        fits = [np.any([need.fits(as_arrays) for need in needs], axis=0) for needs in self._needs]
        taken = np.where(fits, times, self._time_when_split[:, None])
        slowdown = taken / self._exact_time[:, None]
        # The square makes a rare step that would be very slow worth a bucket.
        return (slowdown + (slowdown - 1) ** 2) * (self._weights * self._exact_time)[:, None]

    def total(self, least: np.ndarray) -> np.ndarray:
        return np.asarray(least.sum(axis=1))
