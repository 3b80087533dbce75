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

from hpu_attn.engine.counters import MEANINGS, NAMES, PATHS, Counters

_FILE_KEY = "hpu_attn_counters"


def _file(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"hpu_attn-{name}.counters")


def shared_counters(additional_config: dict[str, Any]) -> tuple[Counters, Path]:
    """For the first rank: counters that the server can read, and the file to remove at the end."""
    file = _file(additional_config[_FILE_KEY])
    file.touch(0o600, exist_ok=False)
    return Counters(np.asarray(np.memmap(file, np.int64, "r+", shape=len(NAMES)))), file


class _Exporter(Collector):
    file: Path | None = None

    def collect(self) -> Iterator[Metric]:
        numbers = np.fromfile(self.file, np.int64) if self.file and self.file.exists() else ()
        if len(numbers) != len(NAMES):  # The worker has not started, or has stopped.
            return
        values = dict(zip(NAMES, map(float, numbers), strict=True))
        steps = CounterMetricFamily("hpu_attn:steps", "Decode steps, by path.", labels=["path"])
        for path in PATHS:
            steps.add_metric([path], values[path])
        yield steps
        for name, meaning in MEANINGS.items():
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
