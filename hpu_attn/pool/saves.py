"""One rank's saves. The engine's thread starts a copy to the host; another thread stores it.

The copy is queued within the step that filled the block. So the block may then move, or be freed
and used again, while its entry is on the way.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from hpu_attn.pool.batcher import Batcher
from hpu_attn.pool.block import Block, Locate, Stagings
from hpu_attn.pool.staging import BATCH_BYTES
from hpu_attn.pool.store import Store, StoreError
from hpu_attn.pool.tally import Tally

Save = tuple[str, Block]  # with its request's id


class _Batch(NamedTuple):
    saves: Sequence[Save]
    on_the_host: Callable[[], list[Tensor]]


class Saves:
    """Once a block of a request is lost, its later ones are dropped, since they could not hit."""

    def __init__(
        self,
        store: Store,
        stagings: Stagings,
        locate: Locate,
        pp_rank: int,
        tp_rank: int,
        max_pending: int,
    ) -> None:
        """`max_pending` bounds the bytes that wait for the store."""
        self._store = store
        self._stagings = stagings
        self._locate = locate
        self._pp_rank = pp_rank
        self._tp_rank = tp_rank
        largest = max(staging.block_bytes for staging in stagings if staging)
        self._room = max(max_pending, largest)  # in bytes
        self._writer = Batcher(self._write, BATCH_BYTES)
        self._steps: deque[deque[tuple[Sequence[Save], Future[Tally]]]] = deque()
        self._unbroken: dict[str, bool] = {}  # by request

    def start(self, saves: Sequence[Save], tally: Tally) -> None:
        """Of a step's blocks, which all ranks are given, save those that fall to this one."""
        due = [
            (id, block)
            for id, block in saves
            if self._stagings.holds(block)
            and block.is_saved_by(self._tp_rank)
            and self._unbroken.setdefault(id, True)
        ]
        bytes_so_far = accumulate(self._size_of([save]) for save in due)
        count = sum(size <= self._room for size in bytes_so_far)
        accepted = due[:count]
        dropped = due[count:]
        if dropped:
            self._unbroken |= {id: False for id, _ in dropped}
            tally.fault(StoreError("It takes saves too slowly, so some are dropped (max_pending)"))
        self._room -= self._size_of(accepted)
        self._steps.append(deque())
        blocks = [block for _, block in accepted]
        for piece in self._stagings.batches(blocks):
            batch = accepted[piece]
            staging = self._stagings.of(blocks[piece.start])
            copy = staging.read(self._locate(blocks[piece]))
            size = self._size_of(batch)
            self._steps[-1].append((batch, self._writer.submit(_Batch(batch, copy), size)))

    def collect(self, tally: Tally, seconds: float = 0) -> int:
        """Wait that long at most. Returns for how many more calls of `start` all has ended."""
        if seconds:
            wait([future for batches in self._steps for _, future in batches], seconds)
        ended = 0
        while self._steps:
            batches = self._steps[0]
            while batches and batches[0][1].done():
                saves, future = batches.popleft()
                self._room += self._size_of(saves)
                tally.add(future.result())
            if batches:
                break
            self._steps.popleft()
            ended += 1
        return ended

    def forget(self, requests: Collection[str]) -> None:
        for id in requests:
            self._unbroken.pop(id, None)

    def close(self) -> None:
        """Waits for the saves that are under way."""
        self._writer.close()

    def _size_of(self, saves: Sequence[Save]) -> int:
        return sum(self._stagings.of(block).block_bytes for _, block in saves)

    def _write(self, batches: list[_Batch]) -> list[Tally]:
        entries = {}
        stamps: dict[str, int] = {}
        tally = Tally()
        for saves, on_the_host in batches:
            for (_, block), tensor in zip(saves, on_the_host(), strict=True):
                for key, part in block.parts(tensor, self._pp_rank, self._tp_rank):
                    entries[key] = self._stagings.of(block).encode(key, part)
                    stamps[key] = max(block.stamp, stamps.get(key, 0))
        try:
            tally.counts["evictions"] += self._store.put(entries, stamps)
        except StoreError as error:
            tally.fault(error)
            for id, _ in (save for batch in batches for save in batch.saves):
                if id in self._unbroken:
                    self._unbroken[id] = False
        else:
            tally.counts["saved_bytes"] += sum(map(len, entries.values()))
            if not self._writer:
                with suppress(StoreError):  # Start-up has named the command that is missing.
                    tally.usage = self._store.usage()
        return [tally, *(Tally() for _ in batches[1:])]
