"""The pool's counters, in vLLM's log and on its /metrics.

They travel as totals since the start, because an offline engine drops the statistics of every step
that yields no token, and a step that only loads is one.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_COUNTERS = {
    "lookups": "Lookups in the KV pool, each one round trip.",
    "hit_blocks": "Blocks that every rank loaded from the KV pool.",
    "loaded_bytes": "Bytes read from the KV pool, by all ranks.",
    "saved_bytes": "Bytes written to the KV pool, by all ranks.",
    "store_errors": "Lookups, loads and saves that the store refused or did not answer.",
    "entry_errors": "Loads that met a damaged or evicted entry.",
}


@dataclass
class Totals(KVConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, later: "Totals") -> "Totals":
        return later

    def reduce(self) -> dict[str, int]:
        return {f"total_{name}": self.data.get(name, 0) for name in _COUNTERS}

    def is_empty(self) -> bool:
        return not self.data


class Exporter(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seen: Counter[tuple[str, int]] = Counter()
        self._counters = {}
        for name, meaning in _COUNTERS.items():
            # vLLM clears only metrics with its own prefix when another engine starts.
            family = self._counter_cls(f"vllm:kv_pool_{name}", meaning, self._labelnames)
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[name, engine] = family.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, total in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(total - self._seen[name, engine_idx])
            self._seen[name, engine_idx] = total
