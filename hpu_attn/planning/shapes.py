"""What planning hands to the kernels: a static shape and one array of integers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hpu_attn.planning.batch import Ints


class Shape(NamedTuple):
    """All that decides a part's tensor shapes, and so which graph runs it."""

    prompt: bool
    tokens: int
    span: int  # blocks read as the slice cache[:span]; 0 on the gather path and for prompts
    gathered: int  # blocks read by id

    @property
    def blocks(self) -> int:
        return self.span + self.gathered

    @property
    def path(self) -> str:
        return "contiguous" if self.span else "gather"

    @property
    def index_size(self) -> int:
        return self.blocks + 2 * (self.tokens if self.prompt else self.blocks)

    def unpack(self, index: Any) -> tuple[Any, Any, Any]:
        """The three views of a part's index, be it an array or a tensor.

        Decode has one entry per block read: its `block`, the `row` of the query that reads it, and
        its `reach`, the query's position less that of the block's first slot. An entry that nobody
        owns has row `tokens` and reach -1.

        A prompt lays its `blocks` end to end and numbers their slots. Each query sees the slots
        from `first` to its `own`. A padding query has own -1.
        """
        second = self.blocks + (self.tokens if self.prompt else self.blocks)
        return index[: self.blocks], index[self.blocks : second], index[second:]

    def idle_index(self) -> Ints:
        """An index in which every query is padding."""
        index = np.zeros(self.index_size, np.int64)
        blocks, second, third = self.unpack(index)
        blocks[: self.span] = np.arange(self.span)
        second[:], third[:] = 0 if self.prompt else self.tokens, -1
        return index

    def __str__(self) -> str:
        if self.prompt:
            return f"prompt of {self.tokens} tokens over {self.gathered} blocks"
        lanes = f"{self.span} sliced and {self.gathered} gathered blocks"
        return f"decode of {self.tokens} tokens over {lanes}"


@dataclass(frozen=True)
class Part:
    """Queries that one kernel call serves."""

    shape: Shape
    places: Ints  # of its queries in the step; fewer than shape.tokens when padded
    index: Ints  # see Shape.unpack
    blocks_in_use: int  # what it would read without padding or holes
