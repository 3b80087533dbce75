"""vLLM's connector interface, passed on to the half that this process plays."""

import logging
import shlex
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)

from hpu_attn.engine.caches import Caches
from hpu_attn.pool.address import parse_address
from hpu_attn.vllm_plugin.connector.identity import model_name
from hpu_attn.vllm_plugin.connector.messages import Loaded, Orders, Receipt
from hpu_attn.vllm_plugin.connector.scheduler import SchedulerHalf
from hpu_attn.vllm_plugin.connector.stats import Exporter, Reporter, Totals
from hpu_attn.vllm_plugin.connector.worker import WorkerHalf
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.cache_specs import narrowest_window
from hpu_attn.vllm_plugin.versions.pool import state_tables
from hpu_attn.vllm_plugin.versions.wrapping import overrides

logger = logging.getLogger(__name__)


@overrides(adds=[] if since("0.27") else ["requires_kv_delivery"])
class PoolConnector(KVConnectorBase_V1, SupportsHMA):
    """An entry holds a block of every layer of its kind, whichever block tables those have."""

    scheduler_half: SchedulerHalf
    _worker: WorkerHalf
    requires_kv_delivery = False  # A lost save is only a later miss.

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._address = parse_address(self._kv_transfer_config.kv_connector_extra_config["url"])
        if role == KVConnectorRole.SCHEDULER:
            self._reporter = Reporter(vllm_config)
            self.scheduler_half = SchedulerHalf(
                vllm_config,
                self._address,
                narrowest_window(kv_cache_config),
                state_tables(kv_cache_config),
            )

    def shutdown(self) -> None:
        if half := getattr(self, "scheduler_half", None) or getattr(self, "_worker", None):
            half.close()

    # In the scheduler. `versions/pool.py` has the calls for which vLLM has no hook.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Loaded]) -> None:
        self.scheduler_half.start([metadata[rank] for rank in sorted(metadata)])

    def on_new_request(self, request: Any) -> None:
        self.scheduler_half.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self.scheduler_half.tokens_to_load(request, num_computed_tokens)
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler_half.allocated(request, [*blocks.get_block_ids()], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self.scheduler_half.orders(scheduler_output)

    def has_pending_push_work(self) -> bool:
        return self.scheduler_half.is_saving

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self.scheduler_half.forget(request)
        return False, None

    request_finished_all_groups = request_finished

    def reset_cache(self) -> bool:
        logger.warning(
            "The KV pool %s is not reset: other servers share it, and an entry cannot go stale, "
            "since its key names the weights. To remove this model's entries, run `hpu-attn pool "
            "purge URL --model %s`.",
            self._address.name,
            shlex.quote(model_name(self._vllm_config)),
        )
        return False

    def get_kv_connector_stats(self) -> Totals | None:
        in_scheduler = self.role == KVConnectorRole.SCHEDULER
        return self._reporter.report(self.scheduler_half.tally) if in_scheduler else None

    # In each worker

    def register_kv_caches(self, kv_caches: Caches) -> None:
        self._worker = WorkerHalf(self._vllm_config, self._address, kv_caches)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.before_forward(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A replayed graph would skip this call."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """A replayed graph would skip this call."""

    def wait_for_save(self) -> None:
        self._worker.after_forward(self._get_connector_metadata())

    def build_connector_worker_meta(self) -> Receipt | None:
        receipt = self._worker.receipt
        return receipt if receipt.tally.counts or receipt.loads or receipt.steps_saved else None

    # In the server

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Totals:
        return Totals(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Exporter:
        return Exporter(*arguments)
