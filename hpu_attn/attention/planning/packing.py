"""Packs a step's prompts into buckets, each of which is one forward pass.

A bucket for prompts is of one of three kinds:

- A prefill has one chunk in each row of a dense batch.
- A gathering decode has several queries to a row. It suits short chunks after ragged contexts.
- A sharing decode has only shared blocks. It suits chunks after a common prefix.

A chunk that suits no bucket is cut, and its pieces run in order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_attn.attention.planning.batch import Batch, Chunks, Ints, Mask, ceil_div
from hpu_attn.attention.planning.decode import DecodePlan, DecodeShape
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.prefill import PrefillPlan, PrefillShape
from hpu_attn.attention.planning.step_time import (
    PAIR,
    Shape,
    needed_pairs,
    pairs_of,
    prefill_time,
    time_of,
)
from hpu_attn.config.errors import InputError

# A step of at least BOUNDED_FROM queries is planned to compute at most MOST_WASTE times the pairs
# of a query and a key that it needs.
BOUNDED_FROM = 128
MOST_WASTE = 4.0
# What padding the pairs by 100% is taken to cost, as a share of the step's time. The later prices
# are tried only to keep that bound.
_PRICES_OF_WASTE = (0.5, 3.0, 100.0)
_HIGHEST_PRICE = 1e30  # stands for infinity, which marks a bucket that can take nothing

_Floats = NDArray[np.float64]


class _Pass(NamedTuple):
    bucket: int  # an index into `PromptBuckets.shapes`
    chunks: Chunks


class _Capacity(NamedTuple):
    """What each bucket can take from the head of a queue of chunks."""

    whole_chunks: Ints
    extra_queries: Ints  # of the next chunk, which is then cut


class PromptBuckets:
    """Every array here has a number for each bucket, so that all are weighed at once."""

    def __init__(self, shapes: Sequence[Shape], block_size: int) -> None:
        self.shapes = list(shapes)
        self.times = np.array([time_of(shape, block_size) for shape in shapes])
        self.pairs = np.array([pairs_of(shape, block_size) for shape in shapes])
        self._block_size = block_size
        self._rows = np.array([shape.rows for shape in shapes])
        self._queries = np.array([shape.queries for shape in shapes])
        self._is_decode = np.array([isinstance(shape, DecodeShape) for shape in shapes])
        # These are 0 for the kinds of bucket that lack them.
        self._context = np.array([getattr(shape, "context", 0) for shape in shapes])
        self._gathered = np.array([getattr(shape, "gathered", 0) for shape in shapes])
        self._shared = np.array([getattr(shape, "shared", 0) for shape in shapes])

    def passes(self, count: Ints, queries: Ints, context: Ints) -> _Floats:
        """Count the passes that `count` equal chunks take, if they all go into one bucket.

        Each argument has a number for each case. The result is [cases, buckets], and is infinite
        where the bucket cannot hold such a chunk.
        """
        count = count[:, None]
        queries = queries[:, None]
        context = context[:, None]
        num_pieces = -(-queries // self._queries)

        # A prefill takes the pieces of a cut chunk one to a pass, each after those before it.
        last_context = context + (num_pieces - 1) * self._queries
        prefill_rows = np.where(num_pieces > 1, 1, self._rows) * (last_context <= self._context)
        blocks_per_row = ceil_div(context + queries, self._block_size)
        decode_rows = np.minimum(self._rows, self._gathered // blocks_per_row)
        rows_per_pass = np.where(self._is_decode, decode_rows, prefill_rows)

        num_passes = -(-count * num_pieces // np.maximum(rows_per_pass, 1))
        return np.where(rows_per_pass > 0, num_passes, np.inf)

    def plan(self, batch: Batch, chunks: Chunks, waiting: Mask) -> list[PrefillPlan | DecodePlan]:
        """Return the passes in order. The `waiting` chunks come last, in the batch's order."""
        passes = self._pack_within_bound(batch, chunks, waiting)
        return [_plan_pass(batch, packed.chunks, self.shapes[packed.bucket]) for packed in passes]

    def _pack_within_bound(self, batch: Batch, chunks: Chunks, waiting: Mask) -> list[_Pass]:
        """Raise the price of padding until the passes keep the bound on wasted pairs."""
        free_chunks = chunks.select(~waiting)
        waiting_chunks = chunks.select(waiting)

        def pack(pair_price: float) -> list[_Pass]:
            first = self._pack(batch, free_chunks, pair_price, may_reorder=True)
            return first + self._pack(batch, waiting_chunks, pair_price, may_reorder=False)

        num_tokens = chunks.lengths.sum()
        if num_tokens < BOUNDED_FROM:
            return pack(pair_price=0)

        needed = needed_pairs(chunks.lengths, chunks.context_lens(batch)).sum()
        ideal_time = prefill_time(num_tokens, 0, needed)
        attempts = []
        scores = []
        for price in _PRICES_OF_WASTE:
            passes = pack(pair_price=price * ideal_time / needed)
            buckets = [packed.bucket for packed in passes]
            pairs = self.pairs[buckets].sum()
            if pairs <= MOST_WASTE * needed:
                return passes
            attempts.append(passes)
            scores.append(self.times[buckets].sum() ** 2 * pairs)
        # The prompts are so short that their attention is a trifle beside one more pass.
        return attempts[np.argmin(scores)]

    def _pack(
        self, batch: Batch, queue: Chunks, pair_price: float, may_reorder: bool
    ) -> list[_Pass]:
        """Take the bucket that serves the queue's head at the best price, until none is left."""
        costs = self.times + pair_price * self.pairs
        passes = []
        while len(queue.starts):
            if may_reorder:  # Put like beside like: fresh prompts first, and then the longest.
                queue = queue.select(np.lexsort((-queue.lengths, queue.starts > 0)))
            contexts = queue.context_lens(batch)
            capacity = self._capacity(batch, queue, contexts)

            # A bucket that cuts a chunk is credited with all of it, and charged for the rest.
            chunk_work = queue.lengths + (PAIR + pair_price) * needed_pairs(queue.lengths, contexts)
            cuts_a_chunk = capacity.extra_queries > 0
            work = np.append(0, chunk_work.cumsum())[capacity.whole_chunks + cuts_a_chunk]
            if not work.any():
                raise InputError(
                    f"Sequence {queue.sequences[0]} has {queue.stops[0]} tokens, more than any "
                    "bucket holds. Warm up with a larger max_model_len."
                )
            rest_costs = self._cost_of_rest(batch, queue, contexts, capacity, costs)
            total_costs = costs + np.where(cuts_a_chunk, rest_costs, 0)
            best = int(np.where(work > 0, total_costs / np.maximum(work, 1), np.inf).argmin())

            taken, queue = _split(queue, capacity.whole_chunks[best], capacity.extra_queries[best])
            passes.append(_Pass(best, taken))
        return passes

    def _cost_of_rest(
        self, batch: Batch, queue: Chunks, contexts: Ints, capacity: _Capacity, costs: _Floats
    ) -> _Floats:
        """For each bucket, return the least cost of what it leaves of the chunk that it cuts."""
        # Many buckets cut alike, so each cut is encoded as one number and priced once.
        num_chunks = len(contexts)
        cut_chunks = np.minimum(capacity.whole_chunks, num_chunks - 1)
        codes = capacity.extra_queries * num_chunks + cut_chunks
        distinct_codes, code_by_bucket = np.unique(codes, return_inverse=True)
        queries_done, cut_chunks = np.divmod(distinct_codes, num_chunks)

        rest_queries = queue.lengths[cut_chunks] - queries_done
        rest_context = contexts[cut_chunks] + queries_done
        if batch.window:
            rest_context = np.minimum(rest_context, batch.window - 1)
        num_passes = self.passes(np.ones_like(cut_chunks), rest_queries, rest_context)
        least_costs = (num_passes * costs).min(axis=1)
        return least_costs[code_by_bucket].clip(max=_HIGHEST_PRICE)

    def _capacity(self, batch: Batch, queue: Chunks, contexts: Ints) -> _Capacity:
        within_reach = slice(0, self._rows.max())
        head = queue.select(within_reach)
        capacity = self._prefill_capacity(head.lengths, contexts[within_reach])

        is_gathering = self._is_decode & (self._shared == 0)
        for queries in set(self._queries[is_gathering].tolist()):
            buckets = is_gathering & (self._queries == queries)
            num_tokens = self._gathering_tokens(batch, head.cut(queries), buckets)
            chunk_ends = np.append(0, head.lengths.cumsum())
            whole_chunks = np.searchsorted(chunk_ends, num_tokens, "right") - 1
            capacity.whole_chunks[buckets] = whole_chunks
            capacity.extra_queries[buckets] = num_tokens - chunk_ends[whole_chunks]

        is_sharing = self._shared > 0
        if is_sharing.any() and np.count_nonzero(contexts >= self._block_size) > 1:
            capacity.whole_chunks[is_sharing] = self._sharing_chunks(batch, head, is_sharing)
        return capacity

    def _prefill_capacity(self, lengths: Ints, contexts: Ints) -> _Capacity:
        """Return the capacity of the prefill buckets, and zeros for the others."""
        # These two are [buckets, chunks].
        has_row = contexts <= self._context[:, None]
        has_row &= np.arange(len(contexts)) < self._rows[:, None]
        fits_whole = has_row & (lengths <= self._queries[:, None])

        whole_chunks = fits_whole.cumprod(axis=1).sum(axis=1)
        # A prefill cuts a chunk only if that is the first of the queue.
        extra_queries = np.where(has_row[:, 0] & (whole_chunks == 0), self._queries, 0)
        whole_chunks[self._is_decode] = 0
        extra_queries[self._is_decode] = 0
        return _Capacity(whole_chunks, extra_queries)

    def _gathering_tokens(self, batch: Batch, rows: Chunks, buckets: Mask) -> Ints:
        """Count the tokens of the leading `rows` that each of these gathering decodes holds."""
        blocks_so_far = rows.block_counts(batch).cumsum()
        num_rows = np.searchsorted(blocks_so_far, self._gathered[buckets], "right")
        num_rows = np.minimum(num_rows, self._rows[buckets])
        return np.append(0, rows.lengths.cumsum())[num_rows]

    def _sharing_chunks(self, batch: Batch, queue: Chunks, buckets: Mask) -> Ints:
        """Count the leading chunks that each of these sharing decodes holds.

        The count is 0 where no two of those chunks have a common block.
        """
        reads_so_far = queue.block_counts(batch).cumsum()
        _, first_reads = np.unique(_sharing_keys(Entries(batch, queue)), return_index=True)
        distinct_so_far = np.sort(first_reads).searchsorted(reads_so_far)
        within_blocks = distinct_so_far.searchsorted(self._shared[buckets], "right")
        within_tokens = queue.lengths.cumsum().searchsorted(self._rows[buckets], "right")
        num_chunks = np.minimum(within_blocks, within_tokens)
        saves_a_read = np.append(False, distinct_so_far < reads_so_far)
        return num_chunks * saves_a_read[num_chunks]


def _sharing_keys(entries: Entries) -> Ints:
    """Return a number for each entry, which is the same for the same block at the same position."""
    return entries.columns * (entries.blocks.max() + 1) + entries.blocks


def _split(queue: Chunks, whole_chunks: int, extra_queries: int) -> tuple[Chunks, Chunks]:
    """Return the first chunks with some queries of the next, and then all the rest."""
    # An array of indices makes a copy, which may be changed below.
    taken = queue.select(np.arange(whole_chunks + (extra_queries > 0)))
    rest = queue.select(slice(whole_chunks, None))
    if extra_queries:
        cut_position = rest.starts[0] + extra_queries
        taken.stops[-1] = cut_position
        rest = rest._replace(starts=rest.starts.copy())
        rest.starts[0] = cut_position
    return taken, rest


def _plan_pass(batch: Batch, chunks: Chunks, shape: Shape) -> PrefillPlan | DecodePlan:
    if isinstance(shape, PrefillShape):
        return PrefillPlan.of(batch, chunks, shape)
    entries = Entries(batch, chunks.cut(shape.queries), shape.queries)
    if shape.shared:
        _, shared_numbers = np.unique(_sharing_keys(entries), return_inverse=True)
        entries = entries.with_shared(shared_numbers)
    return entries.plan(shape)
