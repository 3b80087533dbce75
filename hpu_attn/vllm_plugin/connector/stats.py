"""The pool's counters and gauges, in vLLM's log and on its /metrics.

They travel as totals since the start, because an offline engine drops the statistics of every step
that yields no token, and a step that only loads is one. Several API servers drop none, but each
step's reach only one of them. So those get what is new since the last step.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from hpu_attn.pool.tally import Tally
from hpu_attn.vllm_plugin.versions.wrapping import overrides

_COUNTERS = {
    "lookups": "Requests that were looked up in the KV pool, each time.",
    "hit_blocks": "Blocks that every rank loaded from the KV pool.",
    "loaded_bytes": "Bytes read from the KV pool, by all ranks.",
    "saved_bytes": "Bytes written to the KV pool, by all ranks.",
    "store_errors": "Lookups, loads and saves that the store refused or did not answer.",
    "entry_errors": "Loads that met a damaged or evicted entry.",
    "evictions": "Entries that this engine has evicted from the KV pool to make room.",
}
_GAUGES = {
    "size_bytes": "Bytes in the KV pool's store, whoever wrote them.",
    "capacity_bytes": "The cap of the KV pool's store.",
}


def _has_several_api_servers(config: VllmConfig) -> bool:
    return config.parallel_config._api_process_count > 1


@overrides()
@dataclass
class Totals(KVConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Totals") -> "Totals":
        """The other totals are the later ones."""
        return other

    def reduce(self) -> dict[str, int]:
        totals = {f"total_{name}": self.data.get(name, 0) for name in _COUNTERS}
        return totals | {name: self.data.get(name, 0) for name in _GAUGES}

    def is_empty(self) -> bool:
        return not self.data


class Reporter:
    """Makes each step's statistics in the scheduler."""

    def __init__(self, config: VllmConfig) -> None:
        self._sends_increases = _has_several_api_servers(config)
        self._sent: Counter[str] = Counter()

    def report(self, tally: Tally) -> Totals:
        counts = {name: count - self._sent[name] for name, count in tally.counts.items()}
        if self._sends_increases:
            self._sent.update(counts)
        return Totals(counts | (tally.usage._asdict() if tally.usage else {}))


@overrides()
class Exporter(KVConnectorPromMetrics):
    def __init__(self, config: VllmConfig, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        self._gets_increases = _has_several_api_servers(config)
        self._seen: Counter[tuple[str, int]] = Counter()
        self._metrics = {}
        gauge = partial(self._gauge_cls, multiprocess_mode="mostrecent")
        for kind, meanings in ((self._counter_cls, _COUNTERS), (gauge, _GAUGES)):
            for name, meaning in meanings.items():
                # vLLM clears only metrics with its own prefix when another engine starts.
                family = kind(f"vllm:kv_pool_{name}", meaning, self._labelnames)
                for engine, labels in self.per_engine_labelvalues.items():
                    self._metrics[name, engine] = family.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            metric = self._metrics[name, engine_idx]
            before = self._seen[name, engine_idx]
            if name in _GAUGES:
                metric.set(value)
            elif self._gets_increases:
                metric.inc(value)
            else:
                metric.inc(value - before)
                self._seen[name, engine_idx] = value
