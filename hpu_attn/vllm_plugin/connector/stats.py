"""The pool's counters and gauges, in vLLM's log and on its /metrics.

They travel as totals since the start, because an offline engine drops the statistics of every step
that yields no token, and a step that only loads is one.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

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


@overrides(adds=["of"])
@dataclass
class Totals(KVConnectorStats):
    data: dict[str, int]

    @classmethod
    def of(cls, tally: Tally) -> "Totals":
        return cls({**tally.counts, **(tally.usage._asdict() if tally.usage else {})})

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


@overrides()
class Exporter(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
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
            else:
                metric.inc(value - before)
                self._seen[name, engine_idx] = value
