"""The order of eviction: the least recently used prefix goes first, from its tail.

Each lookup draws a stamp. A sequence's block number i gets that stamp less i, whether the lookup
found it or it is saved later, and a store never lowers an entry's stamp. So every block stands
strictly above those that follow it, whatever any clock says. A new entry that stands below
one that was evicted is evicted at once, since the block before it may be gone.
"""

import time


def now() -> int:
    """In microseconds, which Redis's scores hold exactly, and in which files' dates can be read."""
    return time.time_ns() // 1000


class Clock:
    """It follows the time of day, but never stands still or falls behind another server's."""

    def __init__(self) -> None:
        self._drawn = 0
        self.highest_in_store = 0

    def draw(self, blocks: int) -> int:
        """A stamp that puts that many blocks above all earlier ones."""
        self._drawn = max(self._drawn, self.highest_in_store, now()) + blocks + 1
        return self._drawn
