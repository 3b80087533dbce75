"""The time that the host spends on steps, apart from the programs that they run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from hpu_attn.engine.programs import Graphs


class HostClock:
    def __init__(self, graphs: Graphs) -> None:
        self._graphs = graphs
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        started = self._now()
        yield
        self.seconds += self._now() - started

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Use it within `running`, around a wait for the device."""
        started = self._now()
        yield
        self.seconds -= self._now() - started

    def _now(self) -> float:
        return time.perf_counter() - self._graphs.program_seconds
