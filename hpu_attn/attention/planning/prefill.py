"""A prefill plan: prompts, or chunks of them, as the rows of one dense batch.

A row's keys are its cached context, padded on the left, and then the keys of its queries, padded
on the right. So the distance from a query to a key is the same in every row and every step, and a
kernel knows from the shape alone which keys it can skip.

A packed prefill has one row, in which several chunks lie end to end. Each query then has a window
that reaches back to its sequence's start. Only the first chunk's context lies before the queries.
Any other cached key takes up the place of a query, which is padding.
"""

from dataclasses import dataclass
from typing import Generic

import numpy as np
from typing_extensions import NamedTuple  # That of Python 3.10 cannot be generic.

from hpu_attn.attention.planning.batch import Array, Batch, Chunks, Ints, ceil_div, ranges

LARGEST_TILE = 2048  # queries that a matrix engine attends to in one call
_SMALLEST_TILE = 256
_LENGTH_RATIO = 1.25  # Without buckets, rows whose keys differ by less than this may share a plan.


def query_tile(queries: int, context: int) -> int:
    """How many queries are masked together. Smaller tiles skip more keys in more calls."""
    if context >= 8 * queries:
        num_tiles = 1
    elif context >= 2 * queries:
        num_tiles = 2
    else:
        num_tiles = 4
    size = max(ceil_div(queries, num_tiles), _SMALLEST_TILE)
    return min(size, LARGEST_TILE, queries)


class PrefillIndex(NamedTuple, Generic[Array]):
    """The integers that steer a prefill, as arrays on the host or as tensors on the device."""

    # [rows, context + queries]. Padding repeats the row's nearest real slot, so that a row never
    # reads another request's KV.
    slots: Array
    first_keys: Array  # [rows]: the column of the first real key
    query_lens: Array  # [rows]: 0 for a row of padding
    windows: Array | None = None  # if it is packed, [queries]: how many keys each sees


@dataclass(frozen=True, order=True)
class PrefillShape:
    """All that decides a prefill's tensor shapes, and so which graph runs it."""

    rows: int
    queries: int  # in each row
    context: int  # cached keys before each row's queries
    packed: bool = False

    @property
    def tokens(self) -> int:
        return self.rows * self.queries

    @property
    def query_tile(self) -> int:
        return query_tile(self.queries, self.context)

    def idle_index(self) -> PrefillIndex[Ints]:
        """Return an index in which everything is padding."""
        return PrefillIndex(
            slots=np.zeros((self.rows, self.context + self.queries), np.int64),
            first_keys=np.full(self.rows, self.context),
            query_lens=np.zeros(self.rows, np.int64),
            windows=np.ones(self.queries, np.int64) if self.packed else None,
        )

    def __str__(self) -> str:
        if self.packed:
            return f"packed prefill of {self.queries} tokens after {self.context} cached ones"
        return f"prefill of {self.rows} x {self.queries} tokens after {self.context} cached ones"


@dataclass(frozen=True)
class PrefillPlan:
    shape: PrefillShape
    index: PrefillIndex[Ints]
    token_indices: Ints  # [shape.tokens]: each query's index in the step; -1 for padding
    rows: Chunks  # the queries of each row

    @classmethod
    def of(
        cls, batch: Batch, rows: Chunks, shape: PrefillShape, like: "PrefillPlan | None" = None
    ) -> "PrefillPlan":
        """Lay `rows` out in `shape`, which must be large enough.

        The queries lie as in the plan `like`, if there is one. It must see no fewer keys.
        """
        if shape.packed:
            return cls._packed(batch, rows, shape, like)
        num_rows = len(rows.starts)
        first_keys = rows.first_keys(batch)
        positions = rows.starts[:, None] + np.arange(-shape.context, shape.queries)
        positions = positions.clip(first_keys[:, None], rows.stops[:, None] - 1)

        index = shape.idle_index()
        index.slots[:num_rows] = batch.slots(rows.sequences[:, None], positions)
        index.first_keys[:num_rows] = shape.context - (rows.starts - first_keys)
        index.query_lens[:num_rows] = rows.lengths
        token_indices = batch.token_indices(rows, shape.rows, shape.queries)
        return cls(shape, index, token_indices, rows)

    @classmethod
    def _packed(
        cls, batch: Batch, chunks: Chunks, shape: PrefillShape, like: "PrefillPlan | None"
    ) -> "PrefillPlan":
        lengths = chunks.lengths
        contexts = chunks.context_lens(batch)
        # These count from the first query's column, so that a context's columns are negative.
        if like is None:
            ends = (contexts + lengths).cumsum() - min(contexts[0], shape.context)
        else:
            ends = np.flatnonzero(like.token_indices >= 0)[lengths.cumsum() - 1] + 1
        columns = np.arange(-shape.context, shape.queries)
        owners = ends.searchsorted(columns, "right").clip(max=len(ends) - 1)
        first_keys = chunks.first_keys(batch)[owners]
        positions = columns + (chunks.stops - ends)[owners]
        positions = positions.clip(first_keys, chunks.stops[owners] - 1)

        real_queries = ranges(ends - lengths, lengths)
        windows = np.ones(shape.queries, np.int64)
        windows[real_queries] = (positions - first_keys + 1)[shape.context + real_queries]
        token_indices = np.full(shape.queries, -1)
        token_indices[real_queries] = ranges(batch.first_tokens(chunks), lengths)
        index = PrefillIndex(
            slots=batch.slots(chunks.sequences[owners], positions)[None],
            first_keys=np.zeros(1, np.int64),  # The windows hide the padding.
            query_lens=ends[-1:],
            windows=windows,
        )
        return cls(shape, index, token_indices, chunks)


def unpadded_plans(batch: Batch, chunks: Chunks) -> list[PrefillPlan]:
    """Plan together the chunks that have the same number of queries, and about as many keys."""
    contexts = chunks.context_lens(batch)
    size_classes = np.log(contexts + chunks.lengths) // np.log(_LENGTH_RATIO)
    size_classes[contexts == 0] = -1  # Fresh prompts need no context at all.
    groups: dict[tuple[int, float], list[int]] = {}
    for i, key in enumerate(zip(chunks.lengths.tolist(), size_classes.tolist(), strict=True)):
        groups.setdefault(key, []).append(i)

    plans = []
    for (queries, _), members in groups.items():
        shape = PrefillShape(len(members), queries, context=int(contexts[members].max()))
        plans.append(PrefillPlan.of(batch, chunks.select(members), shape))
    return plans
