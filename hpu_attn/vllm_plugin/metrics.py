"""The runner's counters, on vLLM's /metrics.

The runner and the HTTP server are different processes, and vLLM's statistics have no room for a
plugin's. So each rank counts in its row of a small memory-mapped file, which the server reads.
The file loses its name once all have it open, so that nothing is left when they are killed.
"""

import atexit
import os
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
_SERVER = -1  # Its row follows those of the ranks.
_OPENED = len(NAMES)  # The column in which a process marks that it has the file open.
# The ranks agree on all other counters, but each has its own heads and layers.
_SUMMED = NAMES.index("saturated_kv")


def name_file(config: "VllmConfig") -> None:
    config.additional_config.setdefault(_FILE_KEY, uuid.uuid4().hex)


def _file(config: "VllmConfig") -> Path:
    return Path(tempfile.gettempdir(), f"hpu_attn-{config.additional_config[_FILE_KEY]}.counters")


def shared_counters(config: "VllmConfig", rank: int) -> tuple[Counters, Path]:
    """A rank's counters, which the server can read, and the file to remove at the end."""
    return Counters(_mapped(config, rank)[rank, :_OPENED]), _file(config)


def _mapped(config: "VllmConfig", own_row: int) -> np.ndarray:
    file = _file(config)
    shape = (config.parallel_config.world_size + 1, len(NAMES) + 1)
    with open(os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as opened:
        # Here, since NumPy would grow the file by a write, over what another process has counted.
        opened.truncate(shape[0] * shape[1] * np.dtype(np.int64).itemsize)
        numbers = np.asarray(np.memmap(opened, np.int64, "r+", shape=shape))
    numbers[own_row, _OPENED] = 1
    if numbers[:, _OPENED].all():
        file.unlink(missing_ok=True)
    return numbers


class _Exporter(Collector):
    file: Path | None = None
    numbers: np.ndarray
    labels: tuple[str, ...] = ()  # the values of _LABELS

    def collect(self) -> Iterator[Metric]:
        if not self.file or not self.numbers[0, _OPENED]:  # The first rank is not on this host.
            return
        values = dict(zip(NAMES, map(float, self.numbers[0, :_OPENED]), strict=True))
        values[NAMES[_SUMMED]] = float(self.numbers[:, _SUMMED].sum())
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
    _EXPORTER.numbers = _mapped(config, _SERVER)
    _EXPORTER.file = file
    _EXPORTER.labels = config.model_config.served_model_name, "0"  # There is one engine.
    atexit.register(file.unlink, missing_ok=True)  # The worker may never start.
