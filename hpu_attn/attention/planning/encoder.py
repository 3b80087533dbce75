"""Plans the steps of an encoder, whose inputs come whole and have no blocks."""

from collections.abc import Callable

import numpy as np

from hpu_attn.attention.planning.batch import Batch, Chunks, Ints, Mask, ceil_div, ranges
from hpu_attn.attention.planning.decode import GATHER
from hpu_attn.attention.planning.planner import StepPlan
from hpu_attn.attention.planning.prefill import PrefillPlan
from hpu_attn.attention.planning.shapes import Buckets, EncoderShape, PassShape, Shape

_REASON = "An encoder has no cache, so neither decode path runs."


class EncoderPlanner:
    """With `buckets`, the inputs are packed into the rows of one part. Without, each is a part."""

    def __init__(self, buckets: Buckets | None) -> None:
        self._buckets = buckets

    def plan(
        self,
        batch: Batch,
        decoding: Mask | None = None,
        may_use: Callable[[PassShape], bool] = lambda bucket: True,
    ) -> StepPlan:
        """The arguments are those of `Planner.plan`, of which only the batch matters here."""
        assert not batch.context_lens.any(), "An encoder's input cannot come in chunks."
        lengths = batch.query_lens
        if self._buckets is None:
            parts = [_alone(batch, i) for i in range(len(lengths))]
            return StepPlan([], parts, GATHER, _REASON)
        num_tokens = lengths.sum()
        longest = lengths.max()
        bucket = next(
            bucket
            for bucket in self._buckets.mixed
            if bucket.tokens >= num_tokens and bucket.parts[0].queries >= longest
        )
        return StepPlan([], [_packed(batch, bucket.parts[0])], GATHER, _REASON, bucket)


def most_rows(num_tokens: int, row_length: int) -> int:
    """Give the number of rows that hold any inputs of so many tokens, if none is longer than a row.

    An input begins a row only if the last one has no room for it. So any two neighbours together
    hold more than a row's length.
    """
    return 2 * ceil_div(num_tokens, row_length) - 1


def _alone(batch: Batch, sequence: int) -> PrefillPlan:
    shape = EncoderShape(rows=1, queries=int(batch.query_lens[sequence]))
    token_indices = batch.token_starts[sequence] + np.arange(shape.queries)
    chunks = Chunks.of(batch, np.array([sequence]))
    return PrefillPlan(shape, shape.idle_index(), token_indices, chunks)


def _packed(batch: Batch, shape: Shape) -> PrefillPlan:
    assert isinstance(shape, EncoderShape)
    lengths = batch.query_lens
    token_indices = np.full(shape.tokens, -1)
    token_indices[ranges(_starts_in_rows(lengths, shape.queries), lengths)] = np.arange(
        lengths.sum()
    )
    chunks = Chunks.of(batch, np.arange(len(lengths)))
    return PrefillPlan(shape, shape.idle_index(), token_indices, chunks)


def _starts_in_rows(lengths: Ints, row_length: int) -> Ints:
    """Lay the inputs end to end, but so that none crosses from one row into the next."""
    starts = []
    end = 0
    for length in lengths.tolist():
        room = row_length - end % row_length
        start = end if length <= room else end + room
        starts.append(start)
        end = start + length
    return np.array(starts)
