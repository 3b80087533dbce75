"""Which graphs stay captured within a memory budget."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass

# A capture costs about two runs without a graph. So a shape displaces a graph only once it has run
# this often since that graph last did, and shapes that take turns never displace each other.
_RUNS_TO_DISPLACE = 3


@dataclass
class _Held:
    size: int
    is_prompt: bool
    last_run: int


class GraphBudget:
    """The least recently used graph gives way, but a prompt's first, and none other for a prompt.

    Without its graph a decode is about ten times as slow, and it runs for every token.
    The decisions follow from the sizes and the order of runs alone, so all ranks make the same.
    """

    def __init__(self) -> None:
        self.limit: float = math.inf
        self._held: dict[Hashable, _Held] = {}
        self._runs = 0
        self._runs_without_graph: dict[Hashable, deque[int]] = defaultdict(
            lambda: deque(maxlen=_RUNS_TO_DISPLACE)
        )

    @property
    def used(self) -> int:
        return sum(held.size for held in self._held.values())

    def note_run(self, key: Hashable) -> None:
        self._runs += 1
        if held := self._held.get(key):
            held.last_run = self._runs
        else:
            self._runs_without_graph[key].append(self._runs)

    def to_displace(self, key: Hashable, size: float, is_prompt: bool) -> list[Hashable] | None:
        """The graphs that must go for this one to fit, or None if it may not have their room."""
        missing = self.used + size - self.limit
        displaced = []
        for other in self._giving_way(key, is_prompt):
            if missing <= 0:
                break
            displaced.append(other)
            missing -= self._held[other].size
        return displaced if missing <= 0 else None

    def add(self, key: Hashable, size: int, is_prompt: bool) -> None:
        self._held[key] = _Held(size, is_prompt, self._runs)
        self._runs_without_graph.pop(key, None)

    def remove(self, key: Hashable) -> None:
        del self._held[key]

    def _giving_way(self, key: Hashable, is_prompt: bool) -> list[Hashable]:
        """The graphs that this one may displace, in order."""
        runs = self._runs_without_graph[key]
        wanted_since = runs[0] if len(runs) == _RUNS_TO_DISPLACE else 0
        by_age = sorted(self._held, key=lambda other: self._held[other].last_run)
        prompts = [other for other in by_age if self._held[other].is_prompt]
        stale = [other for other in by_age if self._held[other].last_run < wanted_since]
        if is_prompt:
            return [other for other in stale if self._held[other].is_prompt]
        return prompts + [other for other in stale if not self._held[other].is_prompt]
