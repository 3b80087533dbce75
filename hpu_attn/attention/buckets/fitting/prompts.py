"""What each prompt bucket would cost each sample: an estimate of what `planning.packing` does.

A step takes the cheaper of two ways: all its chunks in one kind of bucket, or each in its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from hpu_attn.attention.buckets import for_prompts
from hpu_attn.attention.buckets.for_sharing import MOST_PAIRS
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.optimiser import UNSERVED
from hpu_attn.attention.planning.batch import Batch, Chunks, ceil_div, starts_of
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.packing import BOUNDED_FROM, PromptBuckets
from hpu_attn.attention.planning.prefill import LARGEST_TILE, PrefillShape
from hpu_attn.attention.planning.step_time import Shape, needed_pairs, prefill_time

_PRICE_OF_WASTE = 0.5  # as the packer's: of padding the pairs by 100%, in the step's time
_MOST_CHUNKS = 4000  # Of a step with many, a few stand for all.
_MOST_FLAT_QUERIES = 32
_QUERY_STEP = 16


class Prompts:
    def __init__(self, limits: Limits, batches: Sequence[Batch], weights: np.ndarray) -> None:
        self._limits, self._weights = limits, weights
        steps, chunks, most = [], [], max(_MOST_CHUNKS // len(batches), 4)
        for batch in batches:
            whole = Chunks.of(batch, np.arange(len(batch.seq_lens)))
            queries, contexts = whole.lengths, whole.starts - whole.first_keys(batch)
            readers, needed = np.bincount(batch.blocks), needed_pairs(queries, contexts).sum()
            shares = np.count_nonzero(contexts >= limits.block_size) > 1
            blocks = np.count_nonzero(readers), np.count_nonzero(readers > 1) * shares
            steps.append(
                (len(queries), queries.max(), contexts.max(), queries.sum(), needed, *blocks)
            )
            count = min(len(queries), most)
            ranks = (2 * np.arange(count) + 1) * len(queries) // (2 * count)
            chunks.append(np.stack([queries, contexts])[:, queries.argsort()[ranks]])
        table = np.array(steps, np.int64).T
        self._counts, self._queries, self._contexts, self._tokens, needed = table[:5]
        self._distinct, self._common = table[5:]
        ideal = prefill_time(self._tokens, 0, needed)
        self._surcharge = _PRICE_OF_WASTE * ideal / needed * (self._tokens >= BOUNDED_FROM)
        self._chunks, kept = np.concatenate(chunks, 1), np.array([x.shape[1] for x in chunks])
        self._owners, self._firsts = np.arange(len(kept)).repeat(kept), starts_of(kept)
        self._chunk_weights = (weights * self._counts / kept)[self._owners]
        self._several = (self._counts > 1).nonzero()[0]

    def exact(self) -> Iterator[Shape]:
        for queries, context in self._chunks.T.tolist():
            yield PrefillShape(1, min(queries, LARGEST_TILE) if context else queries, context)
        table = self._counts, self._queries, self._contexts, self._tokens, self._distinct
        for i in self._several:
            count, queries, context, tokens, distinct = (int(numbers[i]) for numbers in table)
            yield PrefillShape(count, queries, context)
            if context and queries <= _MOST_FLAT_QUERIES:
                blocks = count * ceil_div(context + queries, self._limits.block_size)
                yield DecodeShape(count, 0, blocks, queries)
            if self._common[i]:
                yield DecodeShape(tokens, 0, 0, 1, distinct)

    def usable(self, shape: Shape) -> Shape | None:
        """No bucket takes more memory than the default ones may."""
        limits, queries = self._limits, shape.queries
        if isinstance(shape, PrefillShape):
            queries = ceil_div(queries, _QUERY_STEP) * _QUERY_STEP
        elif shape.shared:
            queries = 1
        shape = limits.cut_prompt(replace(shape, queries=queries))
        if isinstance(shape, PrefillShape):
            keys = shape.rows * shape.context
            small = not keys or (shape.tokens <= LARGEST_TILE and keys <= limits.longest_sequence)
        elif shape.shared:
            small = shape.rows * shape.shared * limits.block_size <= MOST_PAIRS
        else:
            pairs = shape.gathered * shape.queries * limits.block_size
            small = pairs <= for_prompts.MOST_FLAT_PAIRS
        return shape if small else None

    def losses(self, shapes: Sequence[Shape]) -> np.ndarray:
        """The cases are the chunks alone, and then the steps of several chunks."""
        buckets, several = PromptBuckets(shapes, self._limits.block_size), self._several
        queries, contexts = self._chunks
        time, pairs = for_prompts.served_by_one(buckets, np.ones_like(queries), queries, contexts)
        alone = time + np.nan_to_num(pairs, posinf=0) * self._surcharge[self._owners, None]
        passes = buckets.passes(
            *(x[several] for x in (self._counts, self._queries, self._contexts))
        )
        passes = np.minimum(passes, self._sharing_passes(shapes))
        together = passes * (buckets.times + buckets.pairs * self._surcharge[several, None])
        weights = np.concatenate([self._chunk_weights, self._weights[several]])
        return np.concatenate([alone, together]).clip(max=UNSERVED) * weights[:, None]

    def total(self, least: np.ndarray) -> np.ndarray:
        alone, together = np.split(least, [len(self._owners)], axis=1)
        steps = np.add.reduceat(alone, self._firsts, axis=1)
        steps[:, self._several] = np.minimum(steps[:, self._several], together)
        return np.asarray(steps.sum(1))

    def _sharing_passes(self, shapes: Sequence[Shape]) -> np.ndarray:
        """[steps of several chunks, shapes]: the passes in buckets that hold only shared blocks."""
        rows, shared = np.array([(x.rows, getattr(x, "shared", 0)) for x in shapes]).T
        count, tokens, distinct, common = (
            x[self._several, None]
            for x in (self._counts, self._tokens, self._distinct, self._common)
        )
        by_blocks = (shared - common) * count // np.maximum(distinct - common, 1)
        chunks = np.minimum(rows * count // tokens, by_blocks)  # of average size, in one pass
        return np.where((common > 0) & (chunks > 1), -(-count // np.maximum(chunks, 1)), np.inf)
