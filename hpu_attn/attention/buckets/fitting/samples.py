"""Traffic as a sample of steps: their lengths and common prefixes, without tokens or block ids."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import (
    Batch,
    Chunks,
    Ints,
    Mask,
    ceil_div,
    first_visible,
    ranges,
    starts_of,
)
from hpu_attn.cost.card_time import Numbers

MOST_SAMPLES = 1500  # of each phase
_MOST_HOLES = 0.1  # for each block in use, where blocks are remapped
_SCATTERED = 2**32  # So many holes make any span reach the end of the cache.


def holes_in(defrag: bool | None, share: Numbers) -> Numbers:
    """The span's holes for each block in use, if it has `share` of those that remapping allows."""
    return share * _MOST_HOLES + (_SCATTERED if defrag is False else 0)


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
    def empty(cls, weight: float = 0) -> "Sample":
        return cls.unshared(weight, np.zeros(0, np.int64), np.zeros(0, np.int64))

    @classmethod
    def of(cls, weight: float, batch: Batch, sequences: Ints) -> "Sample":
        """Describe these sequences of a real step."""
        if len(sequences) == 0:
            return cls.empty(weight)
        chunks = Chunks.of(batch, sequences)
        counts = chunks.block_counts(batch)
        # A read is one block as one sequence reads it. `blocks` and `readers` have one for each.
        blocks = chunks.blocks(batch)
        readers = np.arange(len(sequences)).repeat(counts)
        first_reader = np.full(blocks.max() + 1, len(sequences))
        np.minimum.at(first_reader, blocks, readers)
        # Whoever shares a block has the same tokens up to there, so the last such block tells all.
        repeats = np.flatnonzero(first_reader[blocks] < readers)
        last_repeats = repeats[np.diff(readers[repeats], append=-1) != 0]
        children = readers[last_repeats]
        first_columns = chunks.first_keys(batch) // batch.block_size
        last_columns = last_repeats - starts_of(counts)[children] + first_columns[children]
        sample = cls.unshared(weight, chunks.starts, chunks.lengths)
        sample.parents[children] = first_reader[blocks[last_repeats]]
        sample.common[children] = (last_columns + 1) * batch.block_size
        return sample

    def select(self, sequences: Ints | slice) -> "Sample":
        """The parents of these sequences must keep their places."""
        return Sample(
            self.weight,
            self.contexts[sequences],
            self.queries[sequences],
            self.parents[sequences],
            self.common[sequences],
        )

    def part(self, sequences: Ints) -> "Sample":
        """Take these sequences, in rising order. They share blocks only with each other."""
        places = np.full(len(self.queries), -1)
        places[sequences] = np.arange(len(sequences))
        taken = self.select(sequences)
        parents = places[taken.parents]
        return taken._replace(parents=parents.clip(min=0), common=taken.common * (parents >= 0))

    def followed_by(self, other: "Sample") -> "Sample":
        """Join the sequences of two samples, which share no block with each other."""
        parents = np.where(other.common > 0, other.parents + len(self.queries), 0)
        return Sample(
            other.weight,
            np.append(self.contexts, other.contexts),
            np.append(self.queries, other.queries),
            np.append(self.parents, parents),
            np.append(self.common, other.common),
        )

    def within(self, limits: Limits, window: int | None, decodes: bool) -> "Sample":
        """Cut the step down to what a scheduler with these limits can send."""
        size = limits.block_size
        most_queries = limits.longest_chunk
        if decodes:
            most_queries = min(most_queries, limits.tokens_per_decode)
        queries = self.queries.clip(1, most_queries)
        contexts = np.minimum(self.contexts, limits.longest_sequence - queries)
        lengths = contexts + queries
        common = np.zeros_like(contexts)
        if limits.shared_blocks:
            common = np.min([self.common, contexts, lengths[self.parents]], axis=0)
        # A window may have left a block behind for its parent, so then each block counts.
        first_counted = first_visible(contexts, window) if window else common
        blocks = ceil_div(lengths, size) - first_counted // size
        fits = queries.cumsum() <= limits.max_num_batched_tokens
        fits &= blocks.cumsum() <= limits.num_blocks
        count = min(np.count_nonzero(fits), limits.max_num_seqs)
        return Sample(self.weight, contexts, queries, self.parents, common).select(slice(count))

    def batch(self, limits: Limits, window: int | None, holes: float) -> Batch:
        """Make block tables for the step. Their span has so many `holes` for each block in use."""
        size = limits.block_size
        lengths = self.contexts + self.queries
        counts = ceil_div(lengths, size)
        starts = starts_of(counts)
        tables = np.arange(counts.sum())  # all of them, end to end
        for child in np.flatnonzero(self.common >= size):
            shared = self.common[child] // size
            source = starts[self.parents[child]]
            tables[starts[child] : starts[child] + shared] = tables[source : source + shared]
        first_columns = first_visible(self.contexts, window) // size
        visible_counts = counts - first_columns
        visible = tables[ranges(starts + first_columns, visible_counts)]
        # The blocks that are in use are spaced evenly over the span.
        is_in_use = np.zeros(len(tables), bool)
        is_in_use[visible] = True
        in_use = np.count_nonzero(is_in_use)
        span = int(min(in_use * (1 + holes), limits.num_blocks))
        blocks = is_in_use.cumsum()[visible] * span // in_use - 1
        table_starts = starts_of(visible_counts) - first_columns
        return Batch(blocks, table_starts, lengths, self.queries, size, window)


class Step(NamedTuple):
    """The decodes and the prompts of one step. Either may be empty, and both have its weight."""

    decode: Sample
    prompt: Sample

    @classmethod
    def of(cls, weight: float, batch: Batch, decoding: Mask) -> "Step":
        """Describe a real step, in which `decoding` marks the sequences that decode."""
        decode = Sample.of(weight, batch, np.flatnonzero(decoding))
        return cls(decode, Sample.of(weight, batch, np.flatnonzero(~decoding)))

    @property
    def weight(self) -> float:
        return self.decode.weight

    def weighing(self, weight: float) -> "Step":
        return Step(self.decode._replace(weight=weight), self.prompt._replace(weight=weight))


class Traffic(NamedTuple):
    decode: Sequence[Sample]  # the steps that only decode
    prompt: Sequence[Sample]  # the prompts of the other steps
    beside: Sequence[Sample]  # for each of those its decodes, which may be none
    window: int | None = None  # if every layer has one, the widest

    @classmethod
    def of_steps(cls, steps: Sequence[Step], window: int | None = None) -> "Traffic":
        plain = [step.decode for step in steps if len(step.prompt.queries) == 0]
        mixed = [step for step in steps if len(step.prompt.queries)]
        return cls(plain, [step.prompt for step in mixed], [step.decode for step in mixed], window)

    def within(self, limits: Limits) -> "Traffic":
        return self._replace(
            decode=[sample.within(limits, self.window, True) for sample in self.decode],
            prompt=[sample.within(limits, self.window, False) for sample in self.prompt],
            beside=[sample.within(limits, self.window, True) for sample in self.beside],
        )


class _Weighted(Protocol):
    @property
    def weight(self) -> float: ...


_Item = TypeVar("_Item", bound=_Weighted)


def thinned_steps(steps: Sequence[Step], most: int = MOST_SAMPLES) -> list[Step]:
    """Keep at most `most` steps that only decode, and as many others."""
    kept = []
    for has_prompt in (False, True):
        of_kind = [step for step in steps if bool(len(step.prompt.queries)) == has_prompt]
        kept += [step.weighing(weight) for weight, step in thinned(of_kind, most)]
    return kept


def thinned(items: Sequence[_Item], most: int = MOST_SAMPLES) -> list[tuple[float, _Item]]:
    """Keep at most `most` items, each with a new weight. Together they weigh as much as all."""
    if len(items) <= most:
        return [(item.weight, item) for item in items]
    ends = np.cumsum([item.weight for item in items], dtype=float)
    share = float(ends[-1]) / most
    points = (np.arange(most) + np.random.default_rng(0).random(most)) * share
    chosen, counts = np.unique(ends[:-1].searchsorted(points, "right"), return_counts=True)
    weights = (counts * share).tolist()
    return [(weight, items[i]) for weight, i in zip(weights, chosen.tolist(), strict=True)]
