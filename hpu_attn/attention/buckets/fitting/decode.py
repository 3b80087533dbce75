"""What each decode bucket would cost each sample, by the rules of `planning.paths`."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.for_sharing import MOST_PAIRS
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch, Chunks, Ints
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.step_time import Shape


class _Need(NamedTuple):
    """A sample, laid out in rows of some number of queries."""

    rows: int
    queries: int
    reads: int
    distinct: int
    span: int
    saved: Ints  # [n]: the reads that are no entries if the n most read blocks are shared

    @classmethod
    def of(cls, batch: Batch, queries: int) -> "_Need":
        rows = Chunks.of(batch, np.arange(len(batch.seq_lens))).cut(queries)
        entries = Entries(batch, rows, queries)
        readers = entries.readers
        saved = np.append(0, np.sort(readers[readers > 1])[::-1].cumsum())
        distinct = int(np.count_nonzero(readers))
        return cls(entries.num_rows, queries, len(entries.blocks), distinct, len(readers), saved)

    def shapes(self, paths: set[str]) -> list[DecodeShape]:
        """With no block shared, and with all that have several readers."""
        shapes = []
        for shared in {0, len(self.saved) - 1}:
            own = self.reads - int(self.saved[shared])
            further = own - (self.distinct - shared)
            shapes.append(DecodeShape(self.rows, 0, max(own, 1), self.queries, shared))
            shapes.append(DecodeShape(self.rows, self.span, further, self.queries, shared))
        return [shape for shape in shapes if shape.path in paths]

    def fits(self, shapes: Ints) -> np.ndarray:
        """`shapes` has a row for each field of `DecodeShape`."""
        rows, sliced, gathered, queries, room = shapes
        shared = np.minimum(room, len(self.saved) - 1)
        in_slice = (self.distinct - shared) * (sliced >= self.span)
        fits = (rows >= self.rows) & (self.reads - self.saved[shared] - in_slice <= gathered)
        if self.reads == self.distinct:  # Such a step takes no bucket that is meant for sharing.
            fits &= (room == 0) & (sliced * gathered == 0)
        return fits & (queries == self.queries)


class Decodes:
    def __init__(
        self,
        limits: Limits,
        batches: Sequence[Batch],
        weights: np.ndarray,
        covering: Sequence[DecodeShape],
    ) -> None:
        """The `covering` buckets hold any step, in several passes if need be."""
        self._limits, self._weights = limits, weights
        self._widths = sorted({shape.queries for shape in covering})
        self._needs = [
            [_Need.of(batch, n) for n in self._widths[: 1 if batch.query_lens.max() == 1 else None]]
            for batch in batches
        ]
        paths = {shape.path for shape in covering}
        self._exact = [[x for need in needs for x in need.shapes(paths)] for needs in self._needs]
        self._least = np.array([min(map(limits.time_of, shapes)) for shapes in self._exact])
        passes = np.array([needs[-1].reads // limits.num_blocks + 1 for needs in self._needs])
        self._when_split = passes * max(map(limits.time_of, covering))

    def exact(self) -> Iterator[Shape]:
        return chain.from_iterable(self._exact)

    def usable(self, shape: Shape) -> Shape | None:
        assert isinstance(shape, DecodeShape)
        queries = next((n for n in self._widths if n >= shape.queries), self._widths[-1])
        shape = self._limits.cut_decode(replace(shape, queries=queries))
        pairs = shape.tokens * shape.shared * self._limits.block_size
        return shape if pairs <= MOST_PAIRS else None

    def losses(self, shapes: Sequence[Shape]) -> np.ndarray:
        sizes = np.array([*map(astuple, shapes)]).T
        times = np.array([*map(self._limits.time_of, shapes)])
        fits = [np.any([need.fits(sizes) for need in needs], 0) for needs in self._needs]
        slowdown = np.where(fits, times, self._when_split[:, None]) / self._least[:, None]
        # The square makes a rare step that would be very slow worth a bucket.
        return (slowdown + (slowdown - 1) ** 2) * (self._weights * self._least)[:, None]

    def total(self, least: np.ndarray) -> np.ndarray:
        return np.asarray(least.sum(1))
