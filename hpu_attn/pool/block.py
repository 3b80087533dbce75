"""A block that is to be loaded or saved."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from hpu_attn.pool.keys import HybridSpace, KeySpace
from hpu_attn.pool.staging import Physical, Staging


class Block(NamedTuple):
    """The K and V of a block's tokens, or the recurrent states that follow its last token."""

    space: KeySpace
    hash: str
    number: int  # its index in its sequence
    # The scheduler's, one for each block table. It is -1 where the block has left a window, and in
    # the tables of the other kind.
    ids: tuple[int, ...]
    stamp: int
    is_state: bool = False

    def is_saved_by(self, tp_rank: int) -> bool:
        return self.is_state or self.space.saves(tp_rank, self.number)

    def parts(self, tensor: Tensor, pp_rank: int, tp_rank: int) -> Iterator[tuple[str, Tensor]]:
        """Each of a rank's keys for the block, with the layers that it names."""
        if self.is_state:
            assert isinstance(self.space, HybridSpace)
            keys = self.space.state_keys_of_rank(self.hash, pp_rank, tp_rank)
        else:
            keys = self.space.keys_of_rank(self.hash, pp_rank, tp_rank)
        return zip(keys, tensor.chunk(len(keys)), strict=True)


# Where blocks of one kind lie in the caches now. Remapping may move them before any step.
Locate = Callable[[Sequence[Block]], Sequence[Physical]]


class Stagings(NamedTuple):
    """How a rank moves each kind of block. A pipeline stage may have no layer of one kind."""

    kv: Staging | None
    states: Staging | None = None

    def holds(self, block: Block) -> bool:
        return (self.states if block.is_state else self.kv) is not None

    def of(self, block: Block) -> Staging:
        staging = self.states if block.is_state else self.kv
        assert staging
        return staging

    def batches(self, blocks: Sequence[Block]) -> Iterator[slice]:
        """Cut the blocks that this rank holds into pieces of one kind and a bounded size."""
        start = 0
        for _, of_one_kind in groupby(blocks, lambda block: block.is_state):
            run = list(of_one_kind)
            if self.holds(run[0]):
                for piece in self.of(run[0]).batches(len(run)):
                    yield slice(start + piece.start, start + piece.stop)
            start += len(run)
