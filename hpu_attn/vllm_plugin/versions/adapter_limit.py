"""The part of our scheduler that holds the running requests to --max-loras adapters."""

from typing import Any

from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.request import Request, RequestStatus

from hpu_attn.vllm_plugin.versions.lora import digest_of_adapter
from hpu_attn.vllm_plugin.versions.sessions import SessionScheduler


class AdapterScheduler(SessionScheduler):
    """vLLM counts ids, and only those of the step at hand. That is wrong in two ways.

    One id can stand for two sets of weights. And a running request may sit a step out, as in a
    pipeline, so vLLM admits one adapter too many, and an assertion ends the engine a step later.
    """

    lora_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._slots = self.lora_config.max_loras if self.lora_config else 0
        self.lora_config = None  # This turns vLLM's own count off.
        self._next_lacks_a_slot = False

    def _note_the_next(self, queue: RequestQueue | None) -> RequestQueue | None:
        """vLLM next asks whether this queue's first request is blocked, by its status alone."""
        if self._slots and queue and (digest := digest_of_adapter(queue.peek_request())):
            others = {digest_of_adapter(request) for request in self.running} - {None, digest}
            self._next_lacks_a_slot = len(others) >= self._slots
        return queue

    def _is_blocked_waiting_status(self, status: RequestStatus) -> bool:
        return self._next_lacks_a_slot or super()._is_blocked_waiting_status(status)

    def _try_promote_blocked_waiting_request(self, request: Request) -> bool:
        lacks_a_slot, self._next_lacks_a_slot = self._next_lacks_a_slot, False
        return not lacks_a_slot and super()._try_promote_blocked_waiting_request(request)
