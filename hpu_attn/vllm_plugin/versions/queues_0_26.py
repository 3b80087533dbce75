"""The part of our scheduler that keeps the waiting queues of vLLM 0.26 to 0.30 moving."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue, RequestQueue, create_request_queue
from vllm.v1.request import Request, RequestStatus, StreamingUpdate

from hpu_attn.vllm_plugin.versions.adapter_limit import AdapterScheduler
from hpu_attn.vllm_plugin.versions.pool import keeps_part_of_a_load
from hpu_attn.vllm_plugin.versions.wrapping import overrides, replace


@overrides()
class QueueScheduler(AdapterScheduler):
    skipped_waiting: RequestQueue

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # These requests wait, and hold blocks for what the pool loads. The oldest load comes first.
        self._loading: list[Request] = []
        self._loading_goes_first = self._next_lacks_a_slot = False
        self._stopped_while_preempted: list[Request] = []

    def _waiting_requests(self) -> Iterable[Request]:
        return chain(self.waiting, self.skipped_waiting)

    # Loads from the KV pool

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
            skipped = self.skipped_waiting
            self.skipped_waiting = create_request_queue(self.policy)
            for request in skipped:
                self.skipped_waiting.add_request(request)
        self._loading = [request for request in self._loading if _holds_a_load(request)]
        if orders := output.kv_connector_metadata:
            self._loading += [self.requests[id] for id in orders.loads]
        return output

    def _update_requests_with_invalid_blocks(
        self, requests: Iterable[Request], invalid_block_ids: set[int], *args: Any, **kwargs: Any
    ) -> tuple[set[str], int, set[int]]:
        """vLLM would always go on from the first block that failed to load."""
        if keeps_part_of_a_load(self.kv_cache_config):
            return super()._update_requests_with_invalid_blocks(
                requests, invalid_block_ids, *args, **kwargs
            )
        failed = set()
        tokens = 0
        for request in requests:
            tables = self.kv_cache_manager.get_block_ids(request.request_id)
            if _holds_a_load(request) and any(map(invalid_block_ids.intersection, tables)):
                failed.add(request.request_id)
                tokens += request.num_computed_tokens
                request.num_computed_tokens = 0
        return failed, tokens, set()

    # Adapters

    def _select_waiting_queue_for_scheduling(self) -> RequestQueue | None:
        """vLLM next asks whether this queue's first request is blocked, by its status alone."""
        queue = self.skipped_waiting
        if not (self._loading_goes_first and queue and queue.peek_request() in self._loading):
            queue = super()._select_waiting_queue_for_scheduling()
        self._next_lacks_a_slot = bool(queue) and self._lacks_a_slot(queue.peek_request())
        return queue

    def _is_blocked_waiting_status(self, status: RequestStatus) -> bool:
        return self._next_lacks_a_slot or super()._is_blocked_waiting_status(status)

    def _try_promote_blocked_waiting_request(self, request: Request) -> bool:
        lacks_a_slot = self._next_lacks_a_slot
        self._next_lacks_a_slot = False
        return not lacks_a_slot and super()._try_promote_blocked_waiting_request(request)

    # Sessions

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().update_from_output(*args, **kwargs)
        while self._stopped_while_preempted:  # vLLM may have taken it out of both queues.
            session = self._stopped_while_preempted.pop()
            self.waiting.remove_requests([session])
            self.skipped_waiting.remove_requests([session])
            self._enqueue_waiting_request(session)
        return outputs

    def _handle_stopped_request(self, request: Request) -> bool:
        finished = super()._handle_stopped_request(request)
        if not finished and not request.num_computed_tokens:
            self._stopped_while_preempted.append(request)
        return finished

    def _update_request_as_session(self, session: Request, update: StreamingUpdate) -> None:
        """The new input replaces the last sampled token, whatever is left in the cache."""
        has_blocks = session.num_computed_tokens > 0
        kept = session.num_computed_tokens = session.num_tokens - 1
        del session.block_hashes[kept // self.hash_block_size :]
        super()._update_request_as_session(session, update)
        session.num_computed_tokens = kept if has_blocks else 0
        replace(session, "num_preemptions", 0)  # The workers have to get it as a new request.
        self._check(session)


def _holds_a_load(request: Request) -> bool:
    """Whether a request for which a load was ordered still waits with the blocks of that load."""
    if request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED):
        return request.num_computed_tokens > 0
    return request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
