"""A block that is to be loaded or saved."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from hpu_attn.pool.keys import KeySpace
from hpu_attn.pool.staging import Physical


class Block(NamedTuple):
    space: KeySpace
    hash: str
    number: int  # its index in its sequence
    ids: tuple[int, ...]  # the scheduler's, one for each block table; -1 where it has left a window
    stamp: int

    def parts(self, tensor: Tensor, pp_rank: int, tp_rank: int) -> Iterator[tuple[str, Tensor]]:
        """Each of a rank's keys for the block, with the layers that it names."""
        keys = self.space.keys_of_rank(self.hash, pp_rank, tp_rank)
        return zip(keys, tensor.chunk(len(keys)), strict=True)


# Where blocks lie in the caches now. Remapping may move them before any step.
Locate = Callable[[Sequence[Block]], Sequence[Physical]]
