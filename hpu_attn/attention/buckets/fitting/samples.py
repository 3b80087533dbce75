"""Traffic as a sample of steps: their lengths and common prefixes, without tokens or block ids."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import (
    Batch,
    Chunks,
    Ints,
    ceil_div,
    first_visible,
    ranges,
    starts_of,
)

MOST_SAMPLES = 1500  # of each phase


class Sample(NamedTuple):
    """The decodes or the prompts of one step. Each array has a number for each sequence."""

    weight: float  # how many steps it stands for
    contexts: Ints
    queries: Ints
    # The first `common` tokens lie in the blocks of the earlier sequence that `parents` names.
    parents: Ints
    common: Ints

    @classmethod
    def unshared(cls, weight: float, contexts: Ints, queries: Ints) -> "Sample":
        return cls(weight, contexts, queries, np.zeros_like(queries), np.zeros_like(queries))

    @classmethod
    def of(cls, weight: float, batch: Batch, sequences: Ints) -> "Sample":
        chunks = Chunks.of(batch, sequences)
        counts, blocks = chunks.block_counts(batch), chunks.blocks(batch)
        readers = np.arange(len(sequences)).repeat(counts)
        first_reader = np.full(blocks.max() + 1, len(sequences))
        np.minimum.at(first_reader, blocks, readers)
        # Whoever shares a block has the same tokens up to there, so the last such block tells all.
        repeats = (first_reader[blocks] < readers).nonzero()[0]
        last = repeats[np.diff(readers[repeats], append=-1) != 0]
        sample, child = cls.unshared(weight, chunks.starts, chunks.lengths), readers[last]
        columns = last + (chunks.first_keys(batch) // batch.block_size - starts_of(counts))[child]
        sample.parents[child] = first_reader[blocks[last]]
        sample.common[child] = (columns + 1) * batch.block_size
        return sample

    def select(self, sequences: Ints | slice) -> "Sample":
        """The parents of these sequences must keep their places."""
        return Sample(self.weight, *(numbers[sequences] for numbers in self[1:]))

    def within(self, limits: Limits, window: int | None, decodes: bool) -> "Sample":
        """Cut down to what a scheduler with these limits can send."""
        most = limits.tokens_per_decode if decodes else limits.longest_chunk
        queries, size = self.queries.clip(1, min(most, limits.longest_chunk)), limits.block_size
        contexts = np.minimum(self.contexts, limits.longest_sequence - queries)
        lengths = contexts + queries
        common = np.min([self.common, contexts, lengths[self.parents]], 0) * limits.shared_blocks
        # A window may have left a block behind for its parent, so then each block counts.
        blocks = ceil_div(lengths, size) - (
            first_visible(contexts, window) // size if window else common // size
        )
        fits = (queries.cumsum() <= limits.max_num_batched_tokens) & (
            blocks.cumsum() <= limits.num_blocks
        )
        sample = Sample(self.weight, contexts, queries, self.parents, common)
        return sample.select(slice(min(np.count_nonzero(fits), limits.max_num_seqs)))

    def batch(self, limits: Limits, window: int | None, holes: float) -> Batch:
        """A batch within `limits`, whose span has so many `holes` for each block in use."""
        size, lengths = limits.block_size, self.contexts + self.queries
        counts = ceil_div(lengths, size)
        starts, blocks = starts_of(counts), np.arange(counts.sum())
        copies = np.stack([starts, starts[self.parents], self.common // size], 1)
        for child, parent, count in copies[self.common >= size].tolist():
            blocks[child : child + count] = blocks[parent : parent + count]
        first, in_use = first_visible(self.contexts, window) // size, np.zeros(len(blocks), bool)
        blocks = blocks[ranges(starts + first, counts - first)]
        in_use[blocks] = True
        rank, count = in_use.cumsum()[blocks], np.count_nonzero(in_use)
        span = int(min(count * (1 + holes), limits.num_blocks))
        table_starts = starts_of(counts - first) - first
        return Batch(rank * span // count - 1, table_starts, lengths, self.queries, size, window)


class Traffic(NamedTuple):
    decode: Sequence[Sample]
    prompt: Sequence[Sample]
    window: int | None = None  # if every layer has one, the widest

    def within(self, limits: Limits) -> "Traffic":
        return self._replace(
            decode=[sample.within(limits, self.window, True) for sample in self.decode],
            prompt=[sample.within(limits, self.window, False) for sample in self.prompt],
        )


class _Weighted(Protocol):
    @property
    def weight(self) -> float: ...


_Item = TypeVar("_Item", bound=_Weighted)


def thinned(items: Sequence[_Item], most: int = MOST_SAMPLES) -> list[tuple[float, _Item]]:
    """At most `most` of the items, each with a new weight. Together they weigh as much as all."""
    if len(items) <= most:
        return [(item.weight, item) for item in items]
    ends = np.cumsum([item.weight for item in items], dtype=float)
    share = float(ends[-1]) / most
    points = (np.arange(most) + np.random.default_rng(0).random(most)) * share
    chosen, counts = np.unique(ends[:-1].searchsorted(points, "right"), return_counts=True)
    return [(n * share, items[i]) for i, n in zip(chosen.tolist(), counts.tolist(), strict=True)]
