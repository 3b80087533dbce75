"""vLLM's connector interface, passed on to the half that this process plays."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)

from hpu_attn.engine.caches import Caches
from hpu_attn.pool.address import parse_address
from hpu_attn.vllm_plugin.connector.messages import Orders, Receipt
from hpu_attn.vllm_plugin.connector.scheduler import SchedulerHalf
from hpu_attn.vllm_plugin.connector.stats import Exporter, Totals
from hpu_attn.vllm_plugin.connector.worker import WorkerHalf
from hpu_attn.vllm_plugin.versions.cache_specs import narrowest_window


class PoolConnector(KVConnectorBase_V1, SupportsHMA):
    """An entry holds a block of every layer, whichever block tables those layers have."""

    _scheduler: SchedulerHalf
    _worker: WorkerHalf
    requires_kv_delivery = False  # A lost save is only a later miss.

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._address = parse_address(self._kv_transfer_config.kv_connector_extra_config["url"])
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = SchedulerHalf(
                vllm_config, self._address, narrowest_window(kv_cache_config)
            )

    def shutdown(self) -> None:
        if half := getattr(self, "_scheduler", None) or getattr(self, "_worker", None):
            half.close()

    # In the scheduler

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, [*blocks.get_block_ids()], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.orders(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.receive(connector_output)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.forget(request)
        return False, None

    request_finished_all_groups = request_finished

    def reset_cache(self) -> bool:
        """Refused: the pool belongs to other servers too."""
        return False

    def get_kv_connector_stats(self) -> Totals | None:
        in_scheduler = self.role == KVConnectorRole.SCHEDULER
        return Totals(dict(self._scheduler.tally.counts)) if in_scheduler else None

    # In each worker

    def register_kv_caches(self, kv_caches: Caches) -> None:
        self._worker = WorkerHalf(self._vllm_config, self._address, kv_caches)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.load(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A replayed graph would skip this call."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """A replayed graph would skip this call."""

    def wait_for_save(self) -> None:
        self._worker.save(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, set(self._get_connector_metadata().loads)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.failed_ids

    def build_connector_worker_meta(self) -> Receipt | None:
        return Receipt(self._worker.tally) if self._worker.tally.counts else None

    # In the server

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Totals:
        return Totals(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Exporter:
        return Exporter(*arguments)
