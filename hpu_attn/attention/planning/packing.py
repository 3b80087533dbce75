"""Packs a step's prompts into buckets, each of which is one forward pass.

A bucket is a prefill, or a decode with several queries to a row, which suits short chunks after
ragged contexts, or a decode of shared blocks alone, which suits chunks after a common prefix. A
chunk that suits no bucket is cut, and its parts run in order.
"""

from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np

from hpu_attn.attention.planning import step_time
from hpu_attn.attention.planning.batch import Batch, Chunks, Ints, ceil_div
from hpu_attn.attention.planning.decode import DecodePlan, DecodeShape
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.prefill import PrefillPlan, PrefillShape
from hpu_attn.attention.planning.step_time import PAIR, Shape, needed_pairs
from hpu_attn.config.errors import InputError

# A step of at least so many queries is planned to take at most so many times the pairs it needs.
BOUNDED_FROM, MOST_WASTE = 128, 4.0
# What padding the pairs by 100% is taken to cost, as a share of the step's time. The later prices
# are tried only to keep the bound.
_PRICES_OF_WASTE = (0.5, 3.0, 100.0)


class PromptBuckets:
    def __init__(self, shapes: Sequence[Shape], block_size: int) -> None:
        self.shapes, self._block_size = list(shapes), block_size
        self.times = np.array([step_time.time_of(shape, block_size) for shape in shapes])
        self.pairs = np.array([step_time.pairs_of(shape, block_size) for shape in shapes])
        self._rows = np.array([shape.rows for shape in shapes])
        self._queries = np.array([shape.queries for shape in shapes])
        self._is_flat = np.array([isinstance(shape, DecodeShape) for shape in shapes])
        self._shared = np.array([getattr(shape, "shared", 0) for shape in shapes])
        self._room = np.array(
            [
                shape.gathered if isinstance(shape, DecodeShape) else shape.context
                for shape in shapes
            ]
        )

    def passes(self, count: Ints, queries: Ints, context: Ints) -> np.ndarray:
        """[cases, buckets]: the passes that `count` equal chunks take in one bucket alone.

        It is infinite where the bucket cannot hold them.
        """
        count, queries, context = count[:, None], queries[:, None], context[:, None]
        pieces = -(-queries // self._queries)
        blocks = ceil_div(context + queries, self._block_size)
        dense_rows = np.where(pieces > 1, 1, self._rows)
        dense_rows = dense_rows * (context + (pieces - 1) * self._queries <= self._room)
        rows = np.where(self._is_flat, np.minimum(self._rows, self._room // blocks), dense_rows)
        return np.where(rows > 0, -(-count * pieces // np.maximum(rows, 1)), np.inf)

    def plan(
        self, batch: Batch, chunks: Chunks, waiting: np.ndarray
    ) -> list[PrefillPlan | DecodePlan]:
        """The passes in their order. The `waiting` chunks come last, and keep the batch's order."""
        queues = (chunks.select(~waiting), True), (chunks.select(waiting), False)
        tokens = chunks.lengths.sum()
        needed = needed_pairs(chunks.lengths, chunks.starts - chunks.first_keys(batch)).sum()
        ideal, tries = step_time.prefill_time(tokens, 0, needed), []
        for price in _PRICES_OF_WASTE:
            surcharge = price * ideal / needed if tokens >= BOUNDED_FROM else 0
            passes = [x for queue in queues for x in self._pack(batch, *queue, surcharge)]
            time, pairs = (
                x[[bucket for bucket, _ in passes]].sum() for x in (self.times, self.pairs)
            )
            if tokens < BOUNDED_FROM or pairs <= MOST_WASTE * needed:
                break
            tries.append((time**2 * pairs, passes))
        else:  # The prompts are so short that their attention is a trifle beside a further pass.
            passes = min(tries, key=itemgetter(0))[1]
        return [_plan(batch, rows, self.shapes[bucket]) for bucket, rows in passes]

    def _pack(
        self, batch: Batch, queue: Chunks, reorder: bool, surcharge: float
    ) -> Iterator[tuple[int, Chunks]]:
        """Again and again, take the bucket that serves the queue's head at the best price."""
        costs = self.times + surcharge * self.pairs
        while len(queue.starts):
            if reorder:  # Like beside like: fresh prompts first, and then the longest.
                queue = queue.select(np.lexsort((-queue.lengths, queue.starts > 0)))
            contexts = queue.starts - queue.first_keys(batch)
            whole, extra = self._capacity(batch, queue, contexts)
            # A bucket that cuts a chunk is charged for the rest of that chunk too.
            # Many buckets cut alike, so each cut is priced once.
            cuts = np.minimum(whole, len(contexts) - 1) + len(contexts) * extra
            cuts, which = np.unique(cuts, return_inverse=True)
            done, cut = np.divmod(cuts, len(contexts))
            rest_context = np.minimum(contexts[cut] + done, (batch.window or 2**62) - 1)
            rest = self.passes(np.ones_like(cut), queue.lengths[cut] - done, rest_context) * costs
            worth = queue.lengths + (PAIR + surcharge) * needed_pairs(queue.lengths, contexts)
            served = np.append(0, worth.cumsum())[whole + (extra > 0)]
            if not served.any():
                raise InputError(
                    f"Sequence {queue.sequences[0]} has {queue.stops[0]} tokens, more than any "
                    "bucket holds. Warm up with a larger max_model_len."
                )
            price = costs + np.where(extra > 0, rest.min(1)[which].clip(max=1e30), 0)
            best = int(np.where(served > 0, price / np.maximum(served, 1), np.inf).argmin())
            taken, queue = _split(queue, whole[best], extra[best])
            yield best, taken

    def _capacity(self, batch: Batch, queue: Chunks, contexts: Ints) -> tuple[Ints, Ints]:
        """For each bucket: the leading chunks that it holds whole, and the queries of one more."""
        head = slice(0, self._rows.max())
        admits = contexts[head] <= self._room[:, None]
        admits &= np.arange(admits.shape[1]) < self._rows[:, None]
        whole = (admits & (queue.lengths[head] <= self._queries[:, None])).cumprod(1).sum(1)
        extra = np.where(admits[:, 0] & (whole == 0), self._queries, 0)
        whole[self._is_flat] = extra[self._is_flat] = 0
        gathering, sharing = self._is_flat & (self._shared == 0), self._shared > 0
        for queries in set(self._queries[gathering].tolist()):
            flat = gathering & (self._queries == queries)
            rows = queue.select(head).cut(queries)
            blocks = rows.block_counts(batch).cumsum()
            count = np.minimum(np.searchsorted(blocks, self._room[flat], "right"), self._rows[flat])
            tokens = np.append(0, rows.lengths.cumsum())[count]
            ends = np.append(0, queue.lengths.cumsum())
            whole[flat] = np.searchsorted(ends, tokens, "right") - 1
            extra[flat] = tokens - ends[whole[flat]]
        if sharing.any() and np.count_nonzero(contexts >= self._block_size) > 1:
            whole[sharing] = self._sharing_capacity(batch, queue.select(head), sharing)
        return whole, extra

    def _sharing_capacity(self, batch: Batch, queue: Chunks, buckets: np.ndarray) -> Ints:
        """The leading chunks that each of these buckets holds, if any two have a common block."""
        reads = queue.block_counts(batch).cumsum()
        _, first_reads = np.unique(_places(Entries(batch, queue)), return_index=True)
        distinct = np.sort(first_reads).searchsorted(reads)
        count = np.minimum(
            distinct.searchsorted(self._shared[buckets], "right"),
            queue.lengths.cumsum().searchsorted(self._rows[buckets], "right"),
        )
        return count * np.append(False, distinct < reads)[count]


def _places(entries: Entries) -> Ints:
    """A number for each entry, which is the same for the same block at the same position."""
    return entries.columns * (entries.blocks.max() + 1) + entries.blocks


def _split(queue: Chunks, whole: int, extra: int) -> tuple[Chunks, Chunks]:
    """The first `whole` chunks and `extra` queries of the next, and then all the rest."""
    taken, rest = queue.select(np.arange(whole + (extra > 0))), queue.select(slice(whole, None))
    if extra:
        rest = rest._replace(starts=rest.starts.copy())
        taken.stops[-1] = rest.starts[0] = rest.starts[0] + extra
    return taken, rest


def _plan(batch: Batch, chunks: Chunks, shape: Shape) -> PrefillPlan | DecodePlan:
    if isinstance(shape, PrefillShape):
        return PrefillPlan.of(batch, chunks, shape)
    entries = Entries(batch, chunks.cut(shape.queries), shape.queries)
    if shape.shared:
        entries = entries.with_shared(np.unique(_places(entries), return_inverse=True)[1])
    return entries.plan(shape)
