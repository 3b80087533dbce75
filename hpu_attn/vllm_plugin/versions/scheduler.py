"""vLLM's scheduler, corrected for priority scheduling and for loads from the KV pool."""

from collections.abc import Iterable
from typing import Any

from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue, RequestQueue, create_request_queue
from vllm.v1.request import Request, RequestStatus

from hpu_attn.errors import InputError
from hpu_attn.vllm_plugin.versions.adapter_limit import AdapterScheduler
from hpu_attn.vllm_plugin.versions.cache_specs import narrowest_window


class Scheduler(AdapterScheduler):
    """No block is cached that will not be computed, and the waiting queue always moves."""

    skipped_waiting: RequestQueue

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # These requests wait, and hold blocks for what the pool loads. The oldest load comes first.
        self._loading: list[Request] = []
        self._loading_goes_first = False

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """Schedule one step. When nothing runs, requests that hold loaded blocks go first.

        vLLM stops at the first waiting request that does not fit, and preempts only running ones.
        So with nothing running, it would wait for ever on blocks that a request behind it holds.
        The oldest load always fits then, because vLLM admitted each later one only with room left
        for the earlier ones to finish their prompts.
        """
        self._loading = [request for request in self._loading if _holds_a_load(request)]
        self._loading_goes_first = bool(self._loading) and not self.running
        if self._loading_goes_first:
            loading = set(self._loading)
            others = [request for request in self.skipped_waiting if request not in loading]
            self.skipped_waiting = FCFSRequestQueue([*self._loading, *others])
        output = super().schedule(*args, **kwargs)
        if self._loading_goes_first:
            skipped, self.skipped_waiting = self.skipped_waiting, create_request_queue(self.policy)
            for request in skipped:
                self.skipped_waiting.add_request(request)
        self._loading = [request for request in self._loading if _holds_a_load(request)]
        if orders := output.kv_connector_metadata:
            self._loading += [self.requests[id] for id in orders.loads]
        return output

    def _select_waiting_queue_for_scheduling(self) -> RequestQueue | None:
        skipped = self.skipped_waiting
        if self._loading_goes_first and skipped and skipped.peek_request() in self._loading:
            return self._note_the_next(skipped)
        return self._note_the_next(super()._select_waiting_queue_for_scheduling())

    def _update_requests_with_invalid_blocks(
        self, requests: Iterable[Request], invalid_block_ids: set[int], *args: Any, **kwargs: Any
    ) -> tuple[set[str], int, set[int]]:
        """With a window, a request whose load failed starts again from nothing.

        vLLM would go on from the first block that failed, though its window was not loaded.
        """
        if not narrowest_window(self.kv_cache_config):
            return super()._update_requests_with_invalid_blocks(
                requests, invalid_block_ids, *args, **kwargs
            )
        failed, tokens = set(), 0
        for request in requests:
            tables = self.kv_cache_manager.get_block_ids(request.request_id)
            if _holds_a_load(request) and any(map(invalid_block_ids.intersection, tables)):
                failed.add(request.request_id)
                tokens, request.num_computed_tokens = tokens + request.num_computed_tokens, 0
        return failed, tokens, set()

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        """Preempt a request, and take its uncomputed blocks out of the prefix cache.

        vLLM caches a block when it allocates it. With priorities it can then preempt the request
        in that same step, so the forward pass never fills the block.
        """
        cache = self.kv_cache_manager
        tables = cache.get_block_ids(request.request_id)
        for group, table in zip(self.kv_cache_config.kv_cache_groups, tables, strict=True):
            computed = request.num_computed_tokens // group.kv_cache_spec.block_size
            cache.evict_blocks(set(table[computed:]))
        super()._preempt_request(request, *args, **kwargs)


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    """The same corrections, with two steps in flight."""


def corrected(chosen: type) -> type:
    """The class that vLLM or a user has chosen, with our corrections."""
    if issubclass(chosen, Scheduler):
        return chosen
    if not issubclass(chosen, scheduler.Scheduler):
        raise InputError(
            f"--scheduler-cls {chosen.__name__} could not end a request that fails. Derive it from "
            "vllm.v1.core.sched.scheduler.Scheduler."
        )
    return type(chosen.__name__, (Scheduler, chosen), {})


def _holds_a_load(request: Request) -> bool:
    """Whether a request for which a load was ordered still waits with the blocks of that load."""
    if request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED):
        return request.num_computed_tokens > 0
    return request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
