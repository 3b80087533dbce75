"""A prefill plan: prompts, or chunks of them, as the rows of one dense batch.

A row's keys are its cached context, padded on the left, and then its queries' own, padded on the
right. So the distance from a query to a key is the same in every row and every step, and a kernel
knows from the shape alone which keys it can skip.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hpu_attn.attention.planning.batch import Batch, Chunks, Ints, ceil_div

LARGEST_TILE = 2048  # queries that a matrix engine attends to in one call
_SMALLEST_TILE = 256


class PrefillIndex(NamedTuple):
    """The integers that steer a prefill, as arrays on the host or as tensors on the device."""

    # [rows, context + queries]. Padding repeats the row's nearest real slot, so that a row never
    # reads another request's KV.
    slots: Any
    first_keys: Any  # [rows]: the column of the first real key
    query_lens: Any  # [rows]: 0 for a row of padding


@dataclass(frozen=True, order=True)
class PrefillShape:
    """All that decides a prefill's tensor shapes, and so which graph runs it."""

    rows: int
    queries: int  # in each row
    context: int  # cached keys before each row's queries

    @property
    def tokens(self) -> int:
        return self.rows * self.queries

    @property
    def query_tile(self) -> int:
        """Queries that are masked together. Smaller tiles skip more keys, but take more calls."""
        tiles = 1 if self.context >= 2 * self.queries else 2 if self.context else 4
        return min(self.queries, max(ceil_div(self.queries, tiles), _SMALLEST_TILE), LARGEST_TILE)

    def idle_index(self) -> PrefillIndex:
        """An index in which everything is padding."""
        return PrefillIndex(
            np.zeros((self.rows, self.context + self.queries), np.int64),
            np.full(self.rows, self.context),
            np.zeros(self.rows, np.int64),
        )

    def __str__(self) -> str:
        return f"prefill of {self.rows} x {self.queries} tokens after {self.context} cached ones"


@dataclass(frozen=True)
class PrefillPlan:
    shape: PrefillShape
    index: PrefillIndex
    token_indices: Ints  # [shape.tokens]: each query's index in the step; -1 for padding
    rows: Chunks

    @classmethod
    def of(cls, batch: Batch, rows: Chunks, shape: PrefillShape) -> "PrefillPlan":
        index, count, first = shape.idle_index(), len(rows.starts), rows.first_keys(batch)
        positions = rows.starts[:, None] + np.arange(-shape.context, shape.queries)
        positions = positions.clip(first[:, None], rows.stops[:, None] - 1)
        index.slots[:count] = batch.slots(rows.sequences[:, None], positions)
        index.first_keys[:count] -= rows.starts - first
        index.query_lens[:count] = rows.lengths
        return cls(shape, index, batch.token_indices(rows, shape.rows, shape.queries), rows)


def unpadded_plans(batch: Batch, chunks: Chunks) -> list[PrefillPlan]:
    """One plan for each query length, and for each range of contexts a quarter wide."""
    contexts = chunks.starts - chunks.first_keys(batch)
    magnitude = np.where(contexts > 0, np.log(contexts + chunks.lengths) // np.log(1.25), -1)
    groups: dict[tuple[int, float], list[int]] = {}
    for i, key in enumerate(zip(chunks.lengths.tolist(), magnitude.tolist(), strict=True)):
        groups.setdefault(key, []).append(i)
    return [
        PrefillPlan.of(
            batch,
            chunks.select(members),
            PrefillShape(len(members), queries, int(contexts[members].max())),
        )
        for (queries, _), members in groups.items()
    ]
