"""One rank's saves and loads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from hpu_attn.pool.entry import EntryError, decode, encode
from hpu_attn.pool.keys import KeySpace
from hpu_attn.pool.staging import Physical, Staging
from hpu_attn.pool.store import Store, StoreError
from hpu_attn.pool.tally import Tally


class Block(NamedTuple):
    hash: str
    number: int  # its index in its sequence
    physical: Physical


class Transfers:
    """Faults go to the tally, and never to the caller."""

    def __init__(
        self, store: Store, staging: Staging, space: KeySpace, pp_rank: int, tp_rank: int
    ) -> None:
        self._store, self._staging, self._space = store, staging, space
        self._pp_rank, self._tp_rank = pp_rank, tp_rank

    def save(self, blocks: Sequence[Block], tally: Tally) -> None:
        """Of the blocks that all ranks are given, those that fall to this one."""
        blocks = [block for block in blocks if self._space.saves(self._tp_rank, block.number)]
        for batch in (blocks[piece] for piece in self._staging.batches(len(blocks))):
            staged = self._staging.read([block.physical for block in batch])
            entries = {
                key: encode(key, part)
                for block, tensor in zip(batch, staged, strict=True)
                for key, part in self._parts(block, tensor)
            }
            try:
                self._store.put(entries)
            except StoreError as error:
                tally.fault(error)
                return
            tally.counts["saved_bytes"] += sum(map(len, entries.values()))

    def load(self, blocks: Sequence[Block], tally: Tally) -> int:
        """Returns how many leading blocks are now in the caches. The others are untouched."""
        for piece in self._staging.batches(len(blocks)):
            batch = blocks[piece]
            staged = self._staging.empty(len(batch))
            count = self._fetch(batch, staged, tally)
            self._staging.write([block.physical for block in batch[:count]], staged[:count])
            if count < len(batch):
                return piece.start + count
        return len(blocks)

    def _fetch(self, batch: Sequence[Block], staged: Tensor, tally: Tally) -> int:
        parts = [list(self._parts(*pair)) for pair in zip(batch, staged, strict=True)]
        count = 0
        try:
            entries = iter(self._store.get([key for own in parts for key, _ in own]))
            for own in parts:
                for key, part in own:
                    if (entry := next(entries)) is None:
                        raise EntryError("was evicted between its lookup and its load")
                    decode(key, entry, part, self._staging.kv_lora_rank)
                    tally.counts["loaded_bytes"] += len(entry)
                count += 1
        except (StoreError, EntryError) as error:
            tally.fault(error)
        return count

    def _parts(self, block: Block, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Each of the block's keys, with the layers that it names."""
        keys = self._space.keys_of_rank(block.hash, self._pp_rank, self._tp_rank)
        return zip(keys, tensor.chunk(len(keys)), strict=True)
