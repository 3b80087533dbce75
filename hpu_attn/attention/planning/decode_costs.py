"""Prices the shape of a decode by a device's profile, so that the planner can compare shapes."""

from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.step_time import FUSED_SDPA, PLAIN_OPERATORS, KernelCosts
from hpu_attn.config.profiles import Profile

_MERGE_COST = 4  # of the operators that merge the shared blocks' results, in sliced blocks


class DecodeCosts:
    """All prices are in the unit of the profile's `sliced_block_cost`."""

    def __init__(self, profile: Profile, kernel: KernelCosts) -> None:
        self._sliced_block = profile.sliced_block_cost
        self._gathered_block = profile.gathered_block_cost
        self._extra_query = kernel.query

        # A calibrated profile has measured the shared blocks. Otherwise the kernel's counts serve.
        shared_block = None
        shared_query = None
        if kernel == PLAIN_OPERATORS:
            shared_block = profile.shared_block_cost
            shared_query = profile.shared_query_cost
        elif kernel == FUSED_SDPA:
            shared_block = profile.sdpa_shared_block_cost
            shared_query = profile.sdpa_shared_query_cost
        if shared_block is None:
            shared_block = kernel.shared_block * profile.gathered_block_cost
        if shared_query is None:
            shared_query = kernel.shared_query * profile.sliced_block_cost
        self._shared_block = shared_block
        self._shared_query = shared_query

    def cost(self, shape: DecodeShape) -> float:
        """Return the price of reading the blocks of this shape, padding included."""
        overhead = self._extra_query * shape.entries * (shape.queries - 1)  # in sliced blocks
        if shape.shared:
            overhead += self._extra_query * shape.tokens + _MERGE_COST
        return (
            (shape.sliced + overhead) * self._sliced_block
            + shape.gathered * self._gathered_block
            + shape.shared * self._shared_block_cost(shape.tokens)
        )

    def share_where_cheaper(self, entries: Entries) -> Entries:
        """Share every block that has enough readers to pay for it."""
        shared_cost = self._shared_block_cost(tokens=entries.num_rows * entries.queries)
        entry_cost = self._gathered_block + self._extra_query * (entries.queries - 1)
        min_readers = max(2, shared_cost // entry_cost + 1)
        return entries.share_most_read(len(entries.blocks), min_readers)

    def _shared_block_cost(self, tokens: int) -> float:
        """A shared block meets every query of its pass, whether that reads it or not."""
        return self._shared_block + self._shared_query * tokens
