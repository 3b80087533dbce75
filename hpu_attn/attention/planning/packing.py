"""Packs a step's prompts into buckets, each of which is one call of the attention kernel.

A bucket for prompts is of one of four kinds:

- A prefill has one chunk in each row of a dense batch.
- A packed prefill has chunks end to end, of which only the first may have a long context.
- A decode whose blocks are all shared has any chunks end to end. It suits a common prefix.
- A gathering decode has several queries to a row. It suits short chunks after ragged contexts.

A chunk that suits no bucket is cut into pieces.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_attn.attention.planning.batch import Batch, Chunks, Ints, Mask, ceil_div
from hpu_attn.attention.planning.decode import DecodePlan
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.prefill import PrefillPlan, PrefillShape
from hpu_attn.attention.planning.shapes import Shape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.errors import InputError

_LONGEST_TIME = 1e30  # stands for infinity, which marks a bucket that can take nothing

_Floats = NDArray[np.float64]


class PromptPart(NamedTuple):
    """Some chunks, and a shape that they fit."""

    chunks: Chunks
    shape: Shape

    def plan(self, batch: Batch) -> PrefillPlan | DecodePlan:
        shape = self.shape
        if isinstance(shape, PrefillShape):
            return PrefillPlan.of(batch, self.chunks, shape)
        entries = Entries(batch, self.chunks.cut(shape.queries), shape.queries)
        if shape.shared:
            _, shared_numbers = np.unique(_sharing_keys(entries), return_inverse=True)
            entries = entries.with_shared(shared_numbers)
        return entries.plan(shape)


class PromptChunks:
    """A queue of chunks, with what decides the buckets that hold its head."""

    def __init__(self, batch: Batch, chunks: Chunks) -> None:
        self.batch = batch
        self.chunks = chunks
        self.lengths = chunks.lengths
        self.contexts = chunks.context_lens(batch)

    @classmethod
    def in_order(cls, batch: Batch, chunks: Chunks) -> "PromptChunks":
        """Put like beside like: the longest contexts first, and among equals the longest chunks."""
        order = np.lexsort((-chunks.lengths, -chunks.context_lens(batch)))
        return cls(batch, chunks.select(order))

    @cached_property
    def tokens_so_far(self) -> Ints:
        return self.lengths.cumsum()

    @cached_property
    def keys_so_far(self) -> Ints:
        return (self.contexts + self.lengths).cumsum()

    @cached_property
    def distinct_blocks_so_far(self) -> Ints:
        reads_so_far = self.chunks.block_counts(self.batch).cumsum()
        keys = _sharing_keys(Entries(self.batch, self.chunks))
        _, first_reads = np.unique(keys, return_index=True)
        return np.sort(first_reads).searchsorted(reads_so_far)

    def fit_whole(self, shape: Shape) -> bool:
        """Whether a prefill, or a shape for chunks end to end, holds them all."""
        if isinstance(shape, PrefillShape) and shape.packed:
            before_queries = min(self.contexts[0], shape.context)
            return bool(self.keys_so_far[-1] - before_queries <= shape.queries)
        if isinstance(shape, PrefillShape):
            if len(self.lengths) > shape.rows or self.lengths.max() > shape.queries:
                return False
            return bool(self.contexts.max() <= shape.context)
        if self.tokens_so_far[-1] > shape.rows:
            return False
        return bool(self.distinct_blocks_so_far[-1] <= shape.shared)

    def split(self, whole_chunks: int, extra_queries: int) -> tuple[Chunks, "PromptChunks"]:
        """Return the first chunks with some queries of the next, and then all the rest."""
        # An array of indices makes a copy, which may be changed below.
        taken = self.chunks.select(np.arange(whole_chunks + (extra_queries > 0)))
        rest = self.chunks.select(slice(whole_chunks, None))
        if extra_queries:
            cut_position = rest.starts[0] + extra_queries
            taken.stops[-1] = cut_position
            rest = rest._replace(starts=rest.starts.copy())
            rest.starts[0] = cut_position
        return taken, PromptChunks(self.batch, rest)


class PromptSizes(NamedTuple):
    """The fields of some buckets for prompts, as arrays. A kind that lacks one has 0."""

    rows: Ints
    queries: Ints
    context: Ints
    gathered: Ints
    shared: Ints
    packed: Ints

    @classmethod
    def of(cls, shapes: Sequence[Shape]) -> "PromptSizes":
        return cls._make(
            np.array([getattr(shape, name, 0) for shape in shapes], np.int64)
            for name in cls._fields
        )

    @property
    def is_prefill(self) -> Mask:
        return self.gathered + self.shared == 0

    def times(self, time: StepTime) -> _Floats:
        """The time of each one's attention, without its launch."""
        as_prefill = time.prefill(self.rows, self.queries, self.context, self.packed)
        as_decode = time.decode(self.rows, 0, self.gathered, self.queries, self.shared)
        return np.where(self.is_prefill, as_prefill, as_decode)

    def calls(self, count: Ints, queries: Ints, context: Ints, block_size: int) -> _Floats:
        """Count the calls that `count` equal chunks take, if they all go into one bucket.

        Each argument has a number for each case. The result is [cases, buckets], and is infinite
        where the bucket cannot hold such a chunk. The chunks are taken to share no block.
        """
        count = count[:, None]
        queries = queries[:, None]
        context = context[:, None]
        blocks = ceil_div(context + queries, block_size)
        # A bucket for chunks end to end has one query to a row.
        longest_piece = np.where(self.shared > 0, self.rows, self.queries)
        num_pieces = -(-queries // longest_piece)

        # A prefill takes the pieces of a cut chunk one to a call.
        last_context = context + (num_pieces - 1) * longest_piece
        in_prefill = np.where(num_pieces > 1, 1, self.rows) * (last_context <= self.context)
        rows_for_each = np.where(self.shared > 0, np.minimum(queries, self.rows), 1)
        in_decode = np.minimum(self.rows // rows_for_each, (self.gathered + self.shared) // blocks)
        pieces_per_call = np.where(self.is_prefill, in_prefill, in_decode)

        num_calls = -(-count * num_pieces // np.maximum(pieces_per_call, 1))
        return np.where(pieces_per_call > 0, num_calls, np.inf)


class _Capacity(NamedTuple):
    """What each bucket can take from the head of a queue of chunks."""

    whole_chunks: Ints
    extra_queries: Ints  # of the next chunk, which is then cut


class PromptBuckets:
    """Every array here has a number for each bucket, so that all are weighed at once."""

    def __init__(self, shapes: Sequence[Shape], time: StepTime) -> None:
        self._shapes = list(shapes)
        self._time = time
        self._sizes = PromptSizes.of(shapes)
        self._times = self._sizes.times(time) + time.part_launch

    def pack(self, queue: PromptChunks) -> list[PromptPart]:
        """Take the bucket that serves the queue's head at the best price, until none is left.

        At each turn one bucket might also take all the rest. The quickest of those ends is chosen.
        """
        parts: list[PromptPart] = []
        time_so_far = 0.0
        best_parts: list[PromptPart] = []
        best_time = np.inf
        while time_so_far < best_time and len(queue.lengths):
            capacity = self._capacity(queue)
            ends = np.where(capacity.whole_chunks == len(queue.lengths), self._times, np.inf)
            if time_so_far + ends.min() < best_time:
                best_time = time_so_far + ends.min()
                best_parts = [*parts, PromptPart(queue.chunks, self._shapes[ends.argmin()])]
            best = self._best_for_head(queue, capacity)
            taken, queue = queue.split(capacity.whole_chunks[best], capacity.extra_queries[best])
            parts.append(PromptPart(taken, self._shapes[best]))
            time_so_far += self._times[best]
        return best_parts

    def _best_for_head(self, queue: PromptChunks, capacity: _Capacity) -> int:
        """A bucket that cuts a chunk is credited with all of it, and charged for the rest."""
        chunk_work = self._time.prefill(1, queue.lengths, queue.contexts)
        cuts_a_chunk = capacity.extra_queries > 0
        work = np.append(0, chunk_work.cumsum())[capacity.whole_chunks + cuts_a_chunk]
        if not work.any():
            chunks = queue.chunks
            raise InputError(
                f"Sequence {chunks.sequences[0]} has {chunks.stops[0]} tokens, more than any "
                "bucket holds. Warm up with a larger max_model_len."
            )
        times = self._times + np.where(cuts_a_chunk, self._time_of_rest(queue, capacity), 0)
        prices = np.divide(times, work, out=np.full_like(times, np.inf), where=work > 0)
        return int(prices.argmin())

    def _time_of_rest(self, queue: PromptChunks, capacity: _Capacity) -> _Floats:
        """For each bucket, return the least time of what it leaves of the chunk that it cuts."""
        # Many buckets cut alike, so each cut is encoded as one number and priced once.
        num_chunks = len(queue.lengths)
        cut_chunks = np.minimum(capacity.whole_chunks, num_chunks - 1)
        codes = capacity.extra_queries * num_chunks + cut_chunks
        distinct_codes, code_by_bucket = np.unique(codes, return_inverse=True)
        queries_done, cut_chunks = np.divmod(distinct_codes, num_chunks)

        rest_queries = queue.lengths[cut_chunks] - queries_done
        rest_context = queue.contexts[cut_chunks] + queries_done
        if window := queue.batch.window:
            rest_context = np.minimum(rest_context, window - 1)
        ones = np.ones_like(cut_chunks)
        calls = self._sizes.calls(ones, rest_queries, rest_context, self._time.block_size)
        least_times = (calls * self._times).min(axis=1)
        return least_times[code_by_bucket].clip(max=_LONGEST_TIME)

    def _capacity(self, queue: PromptChunks) -> _Capacity:
        sizes = self._sizes
        capacity = self._prefill_capacity(queue)
        for queries in set(sizes.queries[sizes.gathered > 0].tolist()):
            buckets = (sizes.gathered > 0) & (sizes.queries == queries)
            num_tokens = self._gathering_tokens(queue, queries, buckets)
            _fill(capacity, buckets, queue, num_tokens)

        is_packed = sizes.packed > 0
        if is_packed.any():
            _fill(capacity, is_packed, queue, self._packed_tokens(queue, is_packed))

        is_end_to_end = sizes.shared > 0
        if is_end_to_end.any():
            within_blocks = queue.distinct_blocks_so_far.searchsorted(
                sizes.shared[is_end_to_end], "right"
            )
            num_tokens = np.append(0, queue.tokens_so_far)[within_blocks]
            _fill(capacity, is_end_to_end, queue, np.minimum(num_tokens, sizes.rows[is_end_to_end]))
        return capacity

    def _prefill_capacity(self, queue: PromptChunks) -> _Capacity:
        """Return the capacity of the prefill buckets, and zeros for the others."""
        sizes = self._sizes
        within_reach = slice(0, sizes.rows[sizes.is_prefill].max(initial=1))
        lengths = queue.lengths[within_reach]
        # These two are [buckets, chunks].
        has_row = queue.contexts[within_reach] <= sizes.context[:, None]
        has_row &= np.arange(len(lengths)) < (sizes.rows * sizes.is_prefill)[:, None]
        fits_whole = has_row & (lengths <= sizes.queries[:, None])

        whole_chunks = fits_whole.cumprod(axis=1).sum(axis=1)
        # A prefill cuts a chunk only if that is the first of the queue.
        extra_queries = np.where(has_row[:, 0] & (whole_chunks == 0), sizes.queries, 0)
        return _Capacity(whole_chunks, extra_queries)

    def _packed_tokens(self, queue: PromptChunks, buckets: Mask) -> Ints:
        """Count the leading tokens that each of these packed prefills holds."""
        sizes = self._sizes
        room = sizes.queries[buckets] + np.minimum(sizes.context[buckets], queue.contexts[0])
        first_queries = queue.keys_so_far - queue.lengths
        return (room[:, None] - first_queries).clip(0, queue.lengths).sum(axis=1)

    def _gathering_tokens(self, queue: PromptChunks, queries: int, buckets: Mask) -> Ints:
        """Count the leading tokens that each of these gathering decodes holds."""
        rows = queue.chunks.cut(queries)
        blocks_so_far = rows.block_counts(queue.batch).cumsum()
        num_rows = np.searchsorted(blocks_so_far, self._sizes.gathered[buckets], "right")
        num_rows = np.minimum(num_rows, self._sizes.rows[buckets])
        return np.append(0, rows.lengths.cumsum())[num_rows]


def _fill(capacity: _Capacity, buckets: Mask, queue: PromptChunks, num_tokens: Ints) -> None:
    """Note that each of these buckets takes so many of the queue's leading tokens."""
    chunk_ends = np.append(0, queue.tokens_so_far)
    whole_chunks = np.searchsorted(chunk_ends, num_tokens, "right") - 1
    capacity.whole_chunks[buckets] = whole_chunks
    capacity.extra_queries[buckets] = num_tokens - chunk_ends[whole_chunks]


def _sharing_keys(entries: Entries) -> Ints:
    """Return a number for each entry, which is the same for the same block at the same position."""
    return entries.columns * (entries.blocks.max() + 1) + entries.blocks
