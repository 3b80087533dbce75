"""The runner's counters, on vLLM's /metrics.

The runner and the HTTP server are different processes, and vLLM's statistics have no room for a
plugin's. So the first rank counts in a small memory-mapped file, which the server reads.
"""

import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hpu_attn.planning.planner import StepPlan

_FILE_KEY = "hpu_attn_counters"
_PATHS = ("gather", "contiguous")
_COUNTERS = {
    "blocks_read": "Blocks that decode steps read, holes and padding included.",
    "blocks_sliced": "Of those, the blocks read in place.",
    "blocks_gathered": "Of those, the blocks copied by id.",
    "blocks_in_use": "Blocks that decode steps needed, once per query.",
    "tokens": "Tokens computed for requests.",
    "padding_tokens": "Tokens computed to fill buckets.",
    "block_copies": "Blocks copied to keep the span short.",
    "late_compilations": "Compilations after warm-up.",
}
_NAMES = (*_PATHS, *_COUNTERS, "last_blocks_read", "last_blocks_in_use")


def _file(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"hpu_attn-{name}.counters")


class Counters:
    """The writing side. Ranks other than the first count privately."""

    def __init__(self, additional_config: dict[str, Any], shared: bool) -> None:
        self._file = _file(additional_config[_FILE_KEY]) if shared else None
        self._values = np.zeros(len(_NAMES), np.int64)
        if self._file:
            self._file.touch(0o600, exist_ok=False)
            self._values = np.memmap(self._file, np.int64, "r+", shape=len(_NAMES))

    def add(self, name: str, amount: int) -> None:
        self._values[_NAMES.index(name)] += amount

    def set(self, name: str, value: int) -> None:
        self._values[_NAMES.index(name)] = value

    def count_step(self, step: StepPlan) -> None:
        tokens = sum(np.count_nonzero(part.token_indices >= 0) for part in step.parts)
        self.add("tokens", int(tokens))
        self.add("padding_tokens", int(sum(part.shape.tokens for part in step.parts) - tokens))
        if decode := step.decode:
            self.add(step.path, 1)
            self.add("blocks_sliced", sum(part.shape.sliced for part in decode))
            self.add("blocks_gathered", sum(part.shape.gathered for part in decode))
            for name, amount in (
                ("blocks_read", sum(part.shape.blocks for part in decode)),
                ("blocks_in_use", sum(part.blocks_in_use for part in decode)),
            ):
                self.add(name, amount)
                self.set(f"last_{name}", amount)

    def snapshot(self) -> dict[str, int]:
        return dict(zip(_NAMES, self._values.tolist(), strict=True))

    def close(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)


class _Exporter(Collector):
    file: Path | None = None

    def collect(self) -> Iterator[Metric]:
        numbers = np.fromfile(self.file, np.int64) if self.file and self.file.exists() else ()
        if len(numbers) != len(_NAMES):  # The worker has not started, or has stopped.
            return
        values = dict(zip(_NAMES, map(float, numbers), strict=True))
        steps = CounterMetricFamily("hpu_attn:steps", "Decode steps, by path.", labels=["path"])
        for path in _PATHS:
            steps.add_metric([path], values[path])
        yield steps
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"hpu_attn:{name}", meaning, values[name])
        ratio = values["last_blocks_read"] / max(1, values["last_blocks_in_use"])
        yield GaugeMetricFamily(
            "hpu_attn:blocks_read_per_block_in_use", "In the last decode step.", ratio
        )


_EXPORTER = _Exporter()
REGISTRY.register(_EXPORTER)


def export(additional_config: dict[str, Any]) -> None:
    """Name the engine's file, and serve it from this process."""
    _EXPORTER.file = _file(additional_config.setdefault(_FILE_KEY, uuid.uuid4().hex))
