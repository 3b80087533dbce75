"""The runner's counters, on vLLM's /metrics.

The runner and the HTTP server are different processes, and vLLM's statistics have no room for a
plugin's. So each replica has a small memory-mapped file, with a row for each of its ranks and for
each API server. The file loses its name once all have it open, so that nothing is left when they
are killed.
"""

import atexit
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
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
_OPENED = len(NAMES)  # The column in which a process marks that it has the file open.
_STALLED = _OPENED + 1  # The column in which an API server marks that the replica stands still.
# The ranks agree on all other counters, but each has its own heads and layers.
_SUMMED = NAMES.index("saturated_kv")


def with_file_name(additional_config: dict[str, Any]) -> dict[str, Any]:
    """Name the files of a server's counters, unless they have a name."""
    return {_FILE_KEY: uuid.uuid4().hex} | additional_config


def remove_files(additional_config: dict[str, Any]) -> None:
    """Remove those that still have their names, because a process never started."""
    pattern = _file(additional_config, "*")
    for file in pattern.parent.glob(pattern.name):
        file.unlink(missing_ok=True)


def _file(additional_config: dict[str, Any], replica: int | str) -> Path:
    name = f"hpu_attn-{additional_config[_FILE_KEY]}-{replica}.counters"
    return Path(tempfile.gettempdir(), name)


def shared_counters(config: "VllmConfig", rank: int) -> tuple[Counters, Path]:
    """A rank's counters, which the server can read, and the file to remove at the end."""
    replica = config.parallel_config.data_parallel_index
    numbers = _mapped(config, replica, rank)
    return Counters(numbers[rank, :_OPENED]), _file(config.additional_config, replica)


def _mapped(config: "VllmConfig", replica: int, row: int) -> np.ndarray:
    """Map a replica's file, and mark in `row` that this process has it open."""
    file = _file(config.additional_config, replica)
    parallel = config.parallel_config
    shape = (parallel.world_size + parallel._api_process_count, _STALLED + 1)
    with open(os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as opened:
        # Here, since NumPy would grow the file by a write, over what another process has counted.
        opened.truncate(shape[0] * shape[1] * np.dtype(np.int64).itemsize)
        numbers = np.asarray(np.memmap(opened, np.int64, "r+", shape=shape))
    numbers[row, _OPENED] = 1
    if numbers[:, _OPENED].all():
        file.unlink(missing_ok=True)
    return numbers


@dataclass(frozen=True)
class ReplicaNumbers:
    """One replica's file, as an API server sees it."""

    numbers: np.ndarray
    row: int  # of this API server
    labels: tuple[str, str]  # the values of _LABELS

    @property
    def is_stalled(self) -> bool:
        """Whether any API server has found it so. A probe reaches only one of them."""
        return bool(self.numbers[:, _STALLED].any())

    @property
    def is_stalled_here(self) -> bool:
        return bool(self.numbers[self.row, _STALLED])

    def mark_stalled(self, is_stalled: bool) -> None:
        self.numbers[self.row, _STALLED] = is_stalled

    def counters(self) -> dict[str, float] | None:
        """Give None if the first rank is not on this host."""
        if not self.numbers[0, _OPENED]:
            return None
        values = dict(zip(NAMES, map(float, self.numbers[0, :_OPENED]), strict=True))
        values[NAMES[_SUMMED]] = float(self.numbers[:, _SUMMED].sum())
        return values


class _Exporter(Collector):
    def __init__(self) -> None:
        self.file_name: str | None = None
        self.replicas: list[ReplicaNumbers] = []

    def collect(self) -> Iterator[Metric]:
        if not self.replicas:
            return
        stalled = GaugeMetricFamily(
            "hpu_attn:engine_stalled",
            "1 while /health fails because requests wait and no step ends.",
            labels=_LABELS,
        )
        steps = CounterMetricFamily(
            "hpu_attn:steps", "Decode steps, by path.", labels=[*_LABELS, "path"]
        )
        totals = {
            name: CounterMetricFamily(f"hpu_attn:{name}", meaning, labels=_LABELS)
            for name, meaning in MEANINGS.items()
        }
        ratios = GaugeMetricFamily(
            "hpu_attn:blocks_read_per_block_in_use", "In the last decode step.", labels=_LABELS
        )
        for replica in self.replicas:
            stalled.add_metric(replica.labels, float(replica.is_stalled))
            values = replica.counters()
            if values is None:
                continue
            for path in PATHS:
                steps.add_metric([*replica.labels, path], values[path])
            for name, family in totals.items():
                family.add_metric(replica.labels, values[name])
            ratio = values["last_blocks_read"] / max(1, values["last_blocks_in_use"])
            ratios.add_metric(replica.labels, ratio)
        yield from (stalled, steps, *totals.values(), ratios)


_EXPORTER = _Exporter()
REGISTRY.register(_EXPORTER)


def export(config: "VllmConfig") -> None:
    """Serve the counters of every replica from this process."""
    file_name = config.additional_config[_FILE_KEY]
    if file_name == _EXPORTER.file_name:
        return
    parallel = config.parallel_config
    row = parallel.world_size + parallel._api_process_rank
    model = config.model_config.served_model_name
    _EXPORTER.file_name = file_name
    _EXPORTER.replicas = [
        ReplicaNumbers(_mapped(config, replica, row), row, (model, str(replica)))
        for replica in range(parallel.data_parallel_size)
    ]
    atexit.register(remove_files, {_FILE_KEY: file_name})


def exported_replicas() -> list[ReplicaNumbers]:
    return _EXPORTER.replicas


def collect_with_ours(collect: Callable[..., Iterable[Metric]], collector: Any) -> list[Metric]:
    """With several API servers, /metrics shows only what this collector reads from their files."""
    return [*collect(collector), *_EXPORTER.collect()]
