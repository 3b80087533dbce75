"""The part of our scheduler that ends a failed request alone, with the cause as its stop reason."""

import logging
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.validation import check_request
from hpu_attn.vllm_plugin.versions.outputs import append_outputs
from hpu_attn.vllm_plugin.versions.wrapping import overrides

logger = logging.getLogger(__name__)


@overrides(adds=["fail", "_check", "_end_failed_requests"])
class FailureScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Causes by request. vLLM may be walking its queues when one is found, so they wait here.
        self._failures: dict[str, str] = {}
        self._unsent: list[tuple[int, EngineCoreOutput]] = []  # with the index of each one's client

    def add_request(self, request: Request) -> None:
        if request.request_id in self._failures:  # Further input must not end it without its cause.
            return
        super().add_request(request)
        self._check(request)

    def has_requests(self) -> bool:
        """A failure needs a step to be reported, even if nothing else is left to do."""
        return bool(self._failures or self._unsent) or super().has_requests()

    def fail(self, request_id: str, cause: str) -> None:
        """The request ends before the next step."""
        self._failures[request_id] = cause

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._end_failed_requests()
        return super().schedule(*args, **kwargs)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        self._failures |= getattr(model_runner_output, "failures", {})
        for id in self.requests.keys() & self.grammar_compile_error_reqs:
            error = self.requests[id].structured_output_request.grammar
            self._failures[id] = f"The structured output cannot be compiled: {error}"
        self._end_failed_requests()
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for client, output in self._unsent:
            batch = outputs.setdefault(client, EngineCoreOutputs())
            append_outputs(batch, EngineCoreOutputs(outputs=[output]))
        self._unsent.clear()
        return outputs

    def _handle_stopped_request(self, request: Request) -> bool:
        if request.status == RequestStatus.FINISHED_ERROR:  # Its grammar has refused a token.
            request.stop_reason = (
                "The structured output cannot go on: its grammar has ended, or does not allow the "
                "next token. Leave out ignore_eos."
            )
        return super()._handle_stopped_request(request)

    def _check(self, request: Request) -> None:
        """Not every request comes by way of the front end's check."""
        try:
            check_request(request, self.vllm_config)
        except InputError as error:
            self._failures[request.request_id] = str(error)

    def _end_failed_requests(self) -> None:
        for id, cause in self._failures.items():
            request = self.requests.get(id)
            if request is not None and not request.is_finished():
                logger.warning("Request %s has failed. %s", id, cause)
                self.finish_requests(id, RequestStatus.FINISHED_ERROR)
                output = EngineCoreOutput(
                    id,
                    [],
                    finish_reason=FinishReason.ERROR,
                    stop_reason=cause,
                    events=request.take_events(),
                    trace_headers=request.trace_headers,
                )
                self._unsent.append((request.client_index, output))
        self._failures.clear()
