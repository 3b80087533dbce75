"""What each prompt bucket would cost each sample: an estimate of what `planning.packing` does.

A step takes the cheaper of two ways: all its chunks in one kind of bucket, or each in its own.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets import for_prompts
from hpu_attn.attention.buckets.for_sharing import MOST_PAIRS
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.optimiser import UNSERVED
from hpu_attn.attention.planning.batch import Batch, Chunks, Ints, ceil_div, starts_of
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.packing import BOUNDED_FROM, PromptBuckets
from hpu_attn.attention.planning.prefill import LARGEST_TILE, PrefillShape
from hpu_attn.attention.planning.step_time import Shape, needed_pairs, prefill_time

_PRICE_OF_WASTE = 0.5  # as the packer's: of padding the pairs by 100%, in the step's time
_MOST_CHUNKS = 4000  # Of a step with many, a few stand for all.
_MOST_FLAT_QUERIES = 32
_QUERY_STEP = 16


class _Step(NamedTuple):
    chunks: int
    tokens: int
    longest_chunk: int
    longest_context: int
    distinct_blocks: int
    shared_blocks: int
    price_of_a_pair: float  # what the packer adds to a bucket's time for each of its pairs
    # The chunks that stand for all.
    queries: Ints
    contexts: Ints

    @classmethod
    def of(cls, batch: Batch, most_chunks: int) -> "_Step":
        chunks = Chunks.of(batch, np.arange(len(batch.seq_lens)))
        queries = chunks.lengths
        contexts = chunks.starts - chunks.first_keys(batch)
        tokens = int(queries.sum())
        readers = np.bincount(batch.blocks)
        can_share = np.count_nonzero(contexts >= batch.block_size) > 1
        pairs = int(needed_pairs(queries, contexts).sum())
        price_of_a_pair = 0.0
        if tokens >= BOUNDED_FROM:
            price_of_a_pair = _PRICE_OF_WASTE * prefill_time(tokens, 0, pairs) / pairs
        count = min(len(queries), most_chunks)
        quantiles = (2 * np.arange(count) + 1) * len(queries) // (2 * count)
        kept = queries.argsort()[quantiles]
        return cls(
            chunks=len(queries),
            tokens=tokens,
            longest_chunk=int(queries.max()),
            longest_context=int(contexts.max()),
            distinct_blocks=int(np.count_nonzero(readers)),
            shared_blocks=int(np.count_nonzero(readers > 1)) if can_share else 0,
            price_of_a_pair=price_of_a_pair,
            queries=queries[kept],
            contexts=contexts[kept],
        )


class Prompts:
    """The prompts of some steps, as a problem for `search`.

    Its cases are first the chunks alone, and then the steps that have several chunks.
    """

    def __init__(self, limits: Limits, batches: Iterable[Batch], weights: np.ndarray) -> None:
        self._limits = limits
        most_chunks = max(_MOST_CHUNKS // len(weights), 4)
        steps = [_Step.of(batch, most_chunks) for batch in batches]
        chunks = np.array([step.chunks for step in steps])
        kept = np.array([len(step.queries) for step in steps])
        prices = np.array([step.price_of_a_pair for step in steps])
        self._first_chunks = starts_of(kept)
        self._has_several = chunks > 1
        self._with_several = [step for step in steps if step.chunks > 1]
        self._chunk_queries = np.concatenate([step.queries for step in steps])
        self._chunk_contexts = np.concatenate([step.contexts for step in steps])
        self._chunk_prices = prices.repeat(kept)
        self._step_prices = prices[self._has_several]
        chunk_weights = (weights * chunks / kept).repeat(kept)
        self._weights = np.concatenate([chunk_weights, weights[self._has_several]])

    def exact(self) -> Iterator[Shape]:
        chunks = zip(self._chunk_queries.tolist(), self._chunk_contexts.tolist(), strict=True)
        for queries, context in chunks:
            yield PrefillShape(1, min(queries, LARGEST_TILE) if context else queries, context)
        for step in self._with_several:
            yield PrefillShape(step.chunks, step.longest_chunk, step.longest_context)
            if step.longest_context and step.longest_chunk <= _MOST_FLAT_QUERIES:
                length = step.longest_context + step.longest_chunk
                blocks = step.chunks * ceil_div(length, self._limits.block_size)
                yield DecodeShape(step.chunks, 0, blocks, step.longest_chunk)
            if step.shared_blocks:
                yield DecodeShape(step.tokens, 0, 0, 1, step.distinct_blocks)

    def usable(self, shape: Shape) -> Shape | None:
        queries = shape.queries
        if isinstance(shape, PrefillShape):
            queries = ceil_div(queries, _QUERY_STEP) * _QUERY_STEP
        elif shape.shared:
            queries = 1
        shape = self._limits.cut_prompt(replace(shape, queries=queries))
        return shape if self._is_small_enough(shape) else None

    def losses(self, shapes: Sequence[Shape]) -> np.ndarray:
        buckets = PromptBuckets(shapes, self._limits.block_size)
        time, pairs = for_prompts.served_by_one(
            buckets, np.ones_like(self._chunk_queries), self._chunk_queries, self._chunk_contexts
        )
        alone = time + np.nan_to_num(pairs, posinf=0) * self._chunk_prices[:, None]
        passes = buckets.passes(
            self._of_steps("chunks"),
            self._of_steps("longest_chunk"),
            self._of_steps("longest_context"),
        )
        passes = np.minimum(passes, self._sharing_passes(shapes))
        together = passes * (buckets.times + buckets.pairs * self._step_prices[:, None])
        return np.concatenate([alone, together]).clip(max=UNSERVED) * self._weights[:, None]

    def total(self, least: np.ndarray) -> np.ndarray:
        alone, together = np.split(least, [len(self._chunk_queries)], axis=1)
        steps = np.add.reduceat(alone, self._first_chunks, axis=1)
        steps[:, self._has_several] = np.minimum(steps[:, self._has_several], together)
        return np.asarray(steps.sum(axis=1))

    def _is_small_enough(self, shape: Shape) -> bool:
        """No bucket takes more memory than the default ones may."""
        limits = self._limits
        if isinstance(shape, PrefillShape):
            keys = shape.rows * shape.context
            return not keys or (shape.tokens <= LARGEST_TILE and keys <= limits.longest_sequence)
        if shape.shared:
            return shape.rows * shape.shared * limits.block_size <= MOST_PAIRS
        return shape.gathered * shape.queries * limits.block_size <= for_prompts.MOST_FLAT_PAIRS

    def _of_steps(self, field: str) -> Ints:
        """This field of each step that has several chunks."""
        return np.array([getattr(step, field) for step in self._with_several], np.int64)

    def _sharing_passes(self, shapes: Sequence[Shape]) -> np.ndarray:
        """[steps of several chunks, shapes]: the passes in buckets that hold only shared blocks."""
        rows = np.array([shape.rows for shape in shapes])
        room = np.array([getattr(shape, "shared", 0) for shape in shapes])
        chunks = self._of_steps("chunks")[:, None]
        tokens = self._of_steps("tokens")[:, None]
        shared = self._of_steps("shared_blocks")[:, None]
        unshared = self._of_steps("distinct_blocks")[:, None] - shared
        # How many chunks of average size fit in one pass.
        by_tokens = rows * chunks // tokens
        by_blocks = (room - shared) * chunks // np.maximum(unshared, 1)
        in_a_pass = np.minimum(by_tokens, by_blocks)
        passes = np.ceil(chunks / np.maximum(in_a_pass, 1))
        return np.where((shared > 0) & (in_a_pass > 1), passes, np.inf)
