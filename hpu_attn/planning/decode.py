"""Lists the blocks that decode queries read, and lays them out for either path."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpu_attn.planning.batch import Batch, Ints, ranges
from hpu_attn.planning.shapes import Part, Shape


@dataclass(frozen=True)
class Entries:
    """One entry for each block of each query, in the queries' order."""

    places: Ints  # per query
    counts: Ints  # per query
    block: Ints
    reach: Ints

    @classmethod
    def of(cls, batch: Batch, sequences: Ints, window: int | None) -> "Entries":
        places, owners, positions = batch.tokens_of(sequences)
        size = batch.block_size
        first = np.maximum(positions - (window - 1), 0) // size if window else 0
        counts = positions // size + 1 - first
        if window or not len(places) == len(sequences) == len(batch.seq_lens):
            block = batch.blocks[ranges(batch.table_starts[owners] + first, counts)]
        else:
            block = batch.blocks
        return cls(places, counts, block, ranges(positions - first * size, counts, -size))

    def take(self, start: int, stop: int) -> "Entries":
        """The entries of the queries from `start` up to `stop`."""
        entries = slice(self.counts[:start].sum(), self.counts[:stop].sum())
        queries = slice(start, stop)
        return Entries(
            self.places[queries], self.counts[queries], self.block[entries], self.reach[entries]
        )

    @cached_property
    def owner(self) -> Ints:
        """For each block id up to the highest in use, one entry that reads it, or -1."""
        owner = np.full(self.block.max() + 1, -1)
        owner[self.block] = np.arange(len(self.block))
        return owner

    def beyond(self, span: int) -> int:
        """How many entries a slice of `span` blocks leaves to be gathered."""
        return len(self.block) - (int(np.count_nonzero(self.owner[:span] >= 0)) if span else 0)

    def exact_shape(self, contiguous: bool) -> Shape:
        span = len(self.owner) if contiguous else 0
        return Shape(False, len(self.places), span, self.beyond(span))

    def lay_out(self, shape: Shape) -> Part:
        """Give each block of the span to one of its readers, and gather for all the others."""
        index = shape.idle_index()
        block, row, reach = shape.unpack(index)
        rows = np.arange(len(self.places)).repeat(self.counts)
        gathered = self.beyond(shape.span)
        lane = slice(shape.span, shape.span + gathered)
        if not shape.span:
            block[lane], row[lane], reach[lane] = self.block, rows, self.reach
            return Part(shape, self.places, index, len(rows))
        owner = self.owner[: shape.span]
        # Owner -1 picks the appended value, which marks a hole.
        row[: len(owner)] = np.concatenate([rows, [shape.tokens]])[owner]
        reach[: len(owner)] = np.concatenate([self.reach, [-1]])[owner]
        if gathered:
            left = np.ones(len(rows) + 1, bool)
            left[owner] = False
            rest = left[:-1].nonzero()[0]
            block[lane], row[lane], reach[lane] = self.block[rest], rows[rest], self.reach[rest]
        return Part(shape, self.places, index, len(rows))
