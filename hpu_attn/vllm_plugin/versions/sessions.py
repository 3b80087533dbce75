"""The part of our scheduler for sessions: requests whose input arrives in pieces, as a stream."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from hpu_attn.vllm_plugin.versions.failures import FailureScheduler
from hpu_attn.vllm_plugin.versions.wrapping import overrides, replace

_IDLE = RequestStatus.WAITING_FOR_STREAMING_REQ
_READY = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


@overrides(adds=["_waiting_requests", "_make_room", "_release_session"])
class SessionScheduler(FailureScheduler):
    """vLLM lets a session keep its blocks and count as running while its client is silent."""

    num_waiting_for_streaming_input: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sessions: set[Request] = set()

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if request.resumable:
            self._sessions.add(self.requests[request.request_id])

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if not self._sessions:
            return super().schedule(*args, **kwargs)
        self._end_failed_requests()
        self._sessions = {session for session in self._sessions if not session.is_finished()}
        for session in self._sessions:
            if session.num_output_placeholders:  # A step past a stop token would join its input.
                replace(session, "next_decode_eligible_step", self.current_step + 2)
        idle = [session for session in self._sessions if session.status == _IDLE]
        num_preempted = sum(not session.num_computed_tokens for session in idle)
        self.num_waiting_for_streaming_input -= num_preempted
        output = super().schedule(*args, **kwargs)
        self.num_waiting_for_streaming_input += num_preempted
        has_tokens_left = output.total_num_scheduled_tokens < self.max_num_scheduled_tokens
        if has_tokens_left and len(self.running) < self.max_num_running_reqs:
            self._make_room()
        return output

    def _waiting_requests(self) -> Iterable[Request]:
        raise NotImplementedError

    def _make_room(self) -> None:
        """If a request is kept waiting, preempt the session whose last input is the oldest."""
        if not any(request.status in _READY for request in self._waiting_requests()):
            return
        # One that has its next input will run in its turn, unless nothing else can.
        states = (_IDLE,) if self.running else (_IDLE, *_READY)
        candidates = [session for session in self._sessions if session.status in states]
        if holders := [session for session in candidates if session.num_computed_tokens]:
            self._release_session(min(holders, key=attrgetter("arrival_time")))

    def _release_session(self, session: Request) -> None:
        """Take its blocks, so that it starts anew or from a prefix hit."""
        self._free_request_blocks(session)
        self._inflight_prefills.discard(session)
        self.reset_preempted_req_ids.add(session.request_id)
        session.num_computed_tokens = 0
