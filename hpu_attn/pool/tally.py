"""What the pool has done and what went wrong, gathered from all ranks to be reported once."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from hpu_attn.pool.header import EntryError
from hpu_attn.pool.store import StoreError, Usage

logger = logging.getLogger(__name__)
QUIET_SECONDS = 60


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    faults: dict[str, str] = field(default_factory=dict)  # the first cause of each kind
    usage: Usage | None = None  # the latest

    def fault(self, error: StoreError | EntryError) -> None:
        if isinstance(error, StoreError):
            kind = "store"
            cause = str(error)
        else:
            kind = "entry"
            cause = f"An entry {error}"
        self.counts[f"{kind}_errors"] += 1
        self.faults.setdefault(kind, cause)

    def add(self, other: "Tally") -> None:
        self.counts += other.counts
        self.faults = other.faults | self.faults
        self.usage = other.usage or self.usage


class Alarm:
    """One warning for a spell of faults of one kind. A quiet minute ends the spell."""

    def __init__(self, pool_name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._pool_name = pool_name
        self._clock = clock
        self._last_seen: dict[str, float] = {}

    def report(self, faults: dict[str, str]) -> None:
        for kind, cause in faults.items():
            now = self._clock()
            repeated = kind in self._last_seen and now - self._last_seen[kind] < QUIET_SECONDS
            self._last_seen[kind] = now
            logger.log(
                logging.DEBUG if repeated else logging.WARNING,
                "KV pool %s: %s. Requests compute what the pool cannot supply; further faults of "
                "this kind are only counted.",
                self._pool_name,
                cause,
            )
