"""The runner's counters, on vLLM's /metrics.

The runner and the HTTP server are different processes, and vLLM's statistics have no room for a
plugin's. So the first rank counts in a small memory-mapped file, which the server reads.
The file loses its name once both have it open, so that nothing is left when they are killed.
"""

import atexit
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hpu_attn.engine.counters import MEANINGS, NAMES, PATHS, Counters

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_FILE_KEY = "hpu_attn_counters"
_LABELS = ("model_name", "engine")  # as on vLLM's own metrics


def name_file(config: "VllmConfig") -> None:
    config.additional_config.setdefault(_FILE_KEY, uuid.uuid4().hex)


def _file(config: "VllmConfig") -> Path:
    return Path(tempfile.gettempdir(), f"hpu_attn-{config.additional_config[_FILE_KEY]}.counters")


def shared_counters(config: "VllmConfig") -> tuple[Counters, Path]:
    """For the first rank: counters that the server can read, and the file to remove at the end."""
    file = _file(config)
    return Counters(_mapped(file)), file


def _mapped(file: Path) -> np.ndarray:
    try:
        file.touch(0o600, exist_ok=False)
        is_second = False
    except FileExistsError:
        is_second = True
    numbers = np.asarray(np.memmap(file, np.int64, "r+", shape=len(NAMES)))
    if is_second:
        file.unlink()
    return numbers


class _Exporter(Collector):
    file: Path | None = None
    numbers: np.ndarray
    labels: tuple[str, ...] = ()  # the values of _LABELS

    def collect(self) -> Iterator[Metric]:
        if not self.file or self.file.exists():  # No worker of this host has opened it.
            return
        values = dict(zip(NAMES, map(float, self.numbers), strict=True))
        steps = CounterMetricFamily(
            "hpu_attn:steps", "Decode steps, by path.", labels=[*_LABELS, "path"]
        )
        for path in PATHS:
            steps.add_metric([*self.labels, path], values[path])
        yield steps
        for name, meaning in MEANINGS.items():
            yield self._family(CounterMetricFamily, name, meaning, values[name])
        ratio = values["last_blocks_read"] / max(1, values["last_blocks_in_use"])
        yield self._family(
            GaugeMetricFamily, "blocks_read_per_block_in_use", "In the last decode step.", ratio
        )

    def _family(self, kind: Any, name: str, meaning: str, value: float) -> Metric:
        family = kind(f"hpu_attn:{name}", meaning, labels=_LABELS)
        family.add_metric(self.labels, value)
        return family


_EXPORTER = _Exporter()
REGISTRY.register(_EXPORTER)


def export(config: "VllmConfig") -> None:
    """Serve the engine's counters from this process."""
    if (file := _file(config)) == _EXPORTER.file:
        return
    _EXPORTER.numbers, _EXPORTER.file = _mapped(file), file
    _EXPORTER.labels = config.model_config.served_model_name, "0"  # There is one engine.
    atexit.register(file.unlink, missing_ok=True)  # The worker may never start.
