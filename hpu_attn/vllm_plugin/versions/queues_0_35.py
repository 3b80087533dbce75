"""The part of our scheduler that keeps the waiting queues moving, from vLLM 0.35."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from vllm.v1.core.sched.request_queue import SchedulingPolicy, create_request_queue
from vllm.v1.request import Request, StreamingUpdate

from hpu_attn.vllm_plugin.versions.adapter_limit import AdapterScheduler
from hpu_attn.vllm_plugin.versions.pool import keeps_part_of_a_load
from hpu_attn.vllm_plugin.versions.wrapping import overrides, replace


@overrides()
class QueueScheduler(AdapterScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Requests that wait with blocks start in the order of their loads, not by priority.

        vLLM stops at the first of them that does not fit, and only the oldest load is sure to.
        """
        super().__init__(*args, **kwargs)
        tally = self.queued_workload_tally
        replace(self, "kv_holding_waiting", create_request_queue(SchedulingPolicy.FCFS, tally))

    def _waiting_requests(self) -> Iterable[Request]:
        return chain(self.waiting, self.kv_holding_waiting, self.async_kv_waiting)

    def _handle_invalid_blocks(self, invalid_block_ids: set[int], *args: Any) -> set[str]:
        """vLLM would always go on from the first block that failed to load."""
        if keeps_part_of_a_load(self.kv_cache_config):
            return super()._handle_invalid_blocks(invalid_block_ids, *args)
        ids = (request.request_id for request in self.kv_holding_waiting)
        tables = self.kv_cache_manager.get_block_ids
        failed = {id for id in ids if any(map(invalid_block_ids.intersection, tables(id)))}
        return self._handle_failed_recving(failed)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        return not self._lacks_a_slot(request) and super()._handle_blocked_waiting_request(request)

    def _update_request_as_session(self, session: Request, update: StreamingUpdate) -> bool:
        """vLLM would drop an input that does not fit, and answer it with no tokens."""
        if super()._update_request_as_session(session, update):
            self._check(session)
            return True
        self.dropped_streaming_updates.remove(session)
        session.streaming_queue.clear()
        length = session.num_tokens - 1 + len(update.prompt_token_ids)
        self.fail(
            session.request_id,
            f"A prompt of {length} tokens cannot be served. With all its streaming input it needs "
            f"room for its output within max_model_len={self.max_model_len}.",
        )
        return False
