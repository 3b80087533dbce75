"""Plans attention for a run of tokens that see each other, as those of Gemma's images do.

What such a query sees is the union of two causal prefills, so the kernels need no other mask. One
is the usual one. The other has the run in reverse, and each query beside the key after its own.
"""

from dataclasses import dataclass
from typing import Generic

import numpy as np
from typing_extensions import NamedTuple

from hpu_attn.attention.planning.batch import Array, Batch, Chunks, Ints
from hpu_attn.attention.planning.prefill import PrefillIndex, PrefillPlan, PrefillShape


class LookaheadIndex(NamedTuple, Generic[Array]):
    earlier: PrefillIndex[Array]  # of the keys up to each query's own
    later: PrefillIndex[Array]  # of the run's keys after it, for the queries in reverse
    reverse: Array  # [tokens]: it reverses the queries, and leaves their padding in place


@dataclass(frozen=True, order=True)
class LookaheadShape:
    """A run's last token sees nothing ahead, so its queries are the others."""

    tokens: int
    context: int  # cached keys before the run

    @property
    def earlier(self) -> PrefillShape:
        return PrefillShape(1, self.tokens, self.context)

    @property
    def later(self) -> PrefillShape:
        return PrefillShape(1, self.tokens, 0)

    def idle_index(self) -> LookaheadIndex[Ints]:
        """Return an index in which everything is padding."""
        reverse = np.arange(self.tokens)
        return LookaheadIndex(self.earlier.idle_index(), self.later.idle_index(), reverse)

    def plan(self, batch: Batch, run: Chunks) -> tuple[LookaheadIndex[Ints], Ints]:
        """Return the index of one run, and each query's index in the step, or -1 for padding."""
        count = int(run.lengths[0]) - 1
        earlier = PrefillPlan.of(batch, run._replace(stops=run.stops - 1), self.earlier)
        columns = np.arange(self.tokens)
        later = self.later.idle_index()
        later.slots[0] = batch.slots(run.sequences, run.stops - 1 - columns.clip(max=count - 1))
        later.query_lens[0] = count
        reverse = np.where(columns < count, count - 1 - columns, columns)
        return LookaheadIndex(earlier.index, later, reverse), earlier.token_indices

    def __str__(self) -> str:
        return f"attention within an image of {self.tokens} tokens after {self.context} cached ones"
