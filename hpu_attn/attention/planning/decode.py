"""A decode plan: a flat list of blocks, each with the row of queries that reads it.

A row is one query, or a few consecutive queries of one sequence, which then share each read of a
block. An entry is one block as one row reads it. A shared block has no entries: it is read once,
against all the queries of the pass, and hidden from those that are not its readers.
"""

from dataclasses import dataclass
from typing import Generic

import numpy as np
from typing_extensions import NamedTuple  # That of Python 3.10 cannot be generic.

from hpu_attn.attention.planning.batch import Array, Chunks, Ints

# The two paths: blocks are copied by id, or read in place as one slice of the cache.
GATHER = "gather"
CONTIGUOUS = "contiguous"


class SharedIndex(NamedTuple, Generic[Array]):
    """The part of a `DecodeIndex` that steers its shared blocks."""

    blocks: Array  # [shared]: their ids
    query_offsets: Array  # [tokens, shared]: negative for a query that does not read the block


class DecodeIndex(NamedTuple, Generic[Array]):
    """The integers that steer a decode, as arrays on the host or as tensors on the device.

    The sliced entries come first, and entry i among them is block i. A hole or a padding entry
    belongs to row 0, which sees none of its slots.
    """

    gathered_blocks: Array  # [gathered]: their ids
    rows: Array  # [entries]: the row that reads each
    # [entries, queries]: the query's position less that of the block's first slot; -1 for padding.
    query_offsets: Array
    shared: SharedIndex[Array] | None = None


@dataclass(frozen=True, order=True)
class DecodeShape:
    """All that decides a decode's tensor shapes, and so which graph runs it."""

    rows: int
    sliced: int  # entries that are read in place, as cache[:sliced]
    gathered: int  # entries that are read by id
    queries: int = 1  # in each row
    shared: int = 0  # blocks that are read by id, once for all rows

    @property
    def tokens(self) -> int:
        return self.rows * self.queries

    @property
    def entries(self) -> int:
        return self.sliced + self.gathered

    @property
    def blocks(self) -> int:
        return self.entries + self.shared

    @property
    def path(self) -> str:
        return CONTIGUOUS if self.sliced else GATHER

    def idle_index(self) -> DecodeIndex[Ints]:
        """Return an index in which everything is padding."""
        shared: SharedIndex[Ints] | None = None
        if self.shared:
            shared = SharedIndex(
                blocks=np.zeros(self.shared, np.int64),
                query_offsets=np.full((self.tokens, self.shared), -1),
            )
        return DecodeIndex(
            gathered_blocks=np.zeros(self.gathered, np.int64),
            rows=np.zeros(self.entries, np.int64),
            query_offsets=np.full((self.entries, self.queries), -1),
            shared=shared,
        )

    def __str__(self) -> str:
        tokens = self.rows if self.queries == 1 else f"{self.rows} x {self.queries}"
        blocks = f"{self.sliced} sliced and {self.gathered} gathered blocks"
        if self.shared:
            blocks += f", and {self.shared} shared ones"
        return f"decode of {tokens} tokens over {blocks}"


@dataclass(frozen=True)
class DecodePlan:
    shape: DecodeShape
    index: DecodeIndex[Ints]
    token_indices: Ints  # [shape.tokens]: each query's index in the step; -1 for padding
    blocks_in_use: int  # what its queries would read one by one, without padding or holes
    rows: Chunks  # the queries of each row
    blocks_shared: int = 0  # without padding
