"""Packs prompts, or chunks of them, side by side over one list of blocks."""

from dataclasses import dataclass

import numpy as np

from hpu_attn.planning.batch import Batch, Ints, ranges, starts_of
from hpu_attn.planning.shapes import Part, Shape


@dataclass(frozen=True)
class Prompts:
    places: Ints  # per query
    first: Ints  # per query; see Shape.unpack
    own: Ints  # per query
    blocks: Ints
    block_size: int

    @classmethod
    def of(cls, batch: Batch, sequences: Ints, window: int | None) -> "Prompts":
        size = batch.block_size
        lengths, queries = batch.seq_lens[sequences], batch.query_lens[sequences]
        skipped = np.maximum(lengths - queries - (window - 1), 0) // size if window else 0
        counts = (lengths - 1) // size + 1 - skipped
        blocks = batch.blocks[ranges(batch.table_starts[sequences] + skipped, counts)]
        places, _, positions = batch.tokens_of(sequences)
        first = starts_of(counts) * size
        own = positions + (first - skipped * size).repeat(queries)
        return cls(places, first.repeat(queries), own, blocks, size)

    def take(self, start: int, stop: int) -> "Prompts":
        """The queries from `start` up to `stop`, with the blocks that they see."""
        places, first, own = (x[start:stop] for x in (self.places, self.first, self.own))
        blocks = self.blocks[first[0] // self.block_size : own[-1] // self.block_size + 1]
        return Prompts(places, first - first[0], own - first[0], blocks, self.block_size)

    def exact_shape(self) -> Shape:
        return Shape(True, len(self.places), 0, len(self.blocks))

    def lay_out(self, shape: Shape) -> Part:
        index = shape.idle_index()
        blocks, first, own = shape.unpack(index)
        count = len(self.places)
        blocks[: len(self.blocks)] = self.blocks
        first[:count], own[:count] = self.first, self.own
        return Part(shape, self.places, index, len(self.blocks))
