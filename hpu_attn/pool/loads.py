"""One rank's loads. Threads fetch entries to the host; the engine's thread copies them in.

A block's physical place is looked up only for that copy, within a step. So remapping may move it
while its entry is on the way, and ranks need not copy in the same step.
"""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from hpu_attn.pool.block import Block, Locate, Stagings
from hpu_attn.pool.header import EntryError
from hpu_attn.pool.store import Store, StoreError
from hpu_attn.pool.tally import Tally

_THREADS = 4
_MOST_FETCHED_AHEAD = 8  # batches, which bounds the host's memory


class _Fetch(NamedTuple):
    piece: slice  # of the load's blocks
    result: Future[tuple[Tensor, Tally]]


@dataclass
class _Load:
    blocks: Sequence[Block]
    unfetched: deque[slice]
    fetching: deque[_Fetch] = field(default_factory=deque)


class Loads:
    """Each is known by a ticket. Faults go to the tally, and never to the caller."""

    def __init__(
        self, store: Store, stagings: Stagings, locate: Locate, pp_rank: int, tp_rank: int
    ) -> None:
        self._store = store
        self._stagings = stagings
        self._locate = locate
        self._pp_rank = pp_rank
        self._tp_rank = tp_rank
        self._loads: dict[int, _Load] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "kv-pool")

    def __len__(self) -> int:
        return len(self._loads)

    def start(self, ticket: int, blocks: Sequence[Block]) -> None:
        self._loads[ticket] = _Load(blocks, deque(self._stagings.batches(blocks)))

    def cancel(self, ticket: int) -> None:
        """Nothing more of it is written."""
        if load := self._loads.pop(ticket, None):
            for fetch in load.fetching:
                fetch.result.cancel()

    def advance(self, tally: Tally, seconds: float, waits: bool) -> dict[int, int]:
        """Copy in what has arrived: one batch, and more for up to `seconds`.

        With `waits`, that time is also spent waiting for the store. Returns how many leading blocks
        are in the caches or are none of this rank's, for each load that has ended.
        """
        ended = {}
        deadline = time.monotonic() + seconds
        while next_of := self._fetch_ahead():
            timeout = deadline - time.monotonic() if waits else 0
            done = wait(next_of, timeout, FIRST_COMPLETED).done
            if not done:
                break
            ticket = min(next_of[future] for future in done)
            load = self._loads[ticket]
            piece, future = load.fetching.popleft()
            staged, batch_tally = future.result()
            tally.add(batch_tally)
            count = piece.start + len(staged)
            staging = self._stagings.of(load.blocks[piece.start])
            staging.write(self._locate(load.blocks[piece.start : count]), staged)
            has_failed = count < piece.stop
            if has_failed or not (load.fetching or load.unfetched):
                ended[ticket] = count if has_failed else len(load.blocks)
                self.cancel(ticket)
            if time.monotonic() >= deadline:
                self._fetch_ahead()
                break
        return ended

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _fetch_ahead(self) -> dict[Future[tuple[Tensor, Tally]], int]:
        """The oldest load goes first. Returns the next batch of each, with its ticket."""
        room = _MOST_FETCHED_AHEAD - sum(len(load.fetching) for load in self._loads.values())
        for load in self._loads.values():
            while room and load.unfetched:
                piece = load.unfetched.popleft()
                room -= 1
                result = self._threads.submit(self._fetch, load.blocks[piece])
                load.fetching.append(_Fetch(piece, result))
        return {
            load.fetching[0].result: ticket for ticket, load in self._loads.items() if load.fetching
        }

    def _fetch(self, batch: Sequence[Block]) -> tuple[Tensor, Tally]:
        """The blocks before the first that is lost."""
        staging = self._stagings.of(batch[0])
        staged = staging.empty(len(batch))
        tally = Tally()
        count = 0
        parts_by_block = [
            list(block.parts(tensor, self._pp_rank, self._tp_rank))
            for block, tensor in zip(batch, staged, strict=True)
        ]
        try:
            entries = iter(self._store.get([key for parts in parts_by_block for key, _ in parts]))
            for parts in parts_by_block:
                for key, part in parts:
                    if (entry := next(entries)) is None:
                        raise EntryError("was evicted between its lookup and its load")
                    staging.decode(key, entry, part)
                    tally.counts["loaded_bytes"] += len(entry)
                count += 1
        except (StoreError, EntryError) as error:
            tally.fault(error)
        return staged[:count], tally
