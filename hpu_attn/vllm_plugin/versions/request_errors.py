"""Gives the caller the cause when its request is bad, or fails while it runs."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM, InputStreamError

from hpu_attn.engine.sampling import FAILURES, LOGITS_NOT_FINITE
from hpu_attn.vllm_plugin.translation import validation
from hpu_attn.vllm_plugin.translation.validation import RequestError
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.image_inputs import check_origin
from hpu_attn.vllm_plugin.versions.multimodal import refuse_media
from hpu_attn.vllm_plugin.versions.wrapping import replace

SHUTTING_DOWN = "The server is shutting down."
RESULT_NOT_FINITE = "The model's result for this input holds NaN or Inf."
# Any other cause lies in the request.
_STATUS_OF_SERVER_FAULTS = {
    FAILURES[LOGITS_NOT_FINITE]: HTTPStatus.INTERNAL_SERVER_ERROR,
    RESULT_NOT_FINITE: HTTPStatus.INTERNAL_SERVER_ERROR,
    SHUTTING_DOWN: HTTPStatus.SERVICE_UNAVAILABLE,
}


def error_of(cause: str) -> Exception:
    """The exception that vLLM's server answers with this cause and its HTTP status."""
    if cause not in _STATUS_OF_SERVER_FAULTS:
        return RequestError(cause)
    if since("0.30"):
        from vllm.exceptions import GenerationError
    else:
        from vllm.entrypoints.openai.engine.protocol import GenerationError

    error = GenerationError(cause)
    replace(error, "status_code", _STATUS_OF_SERVER_FAULTS[cause])
    return error


def check_stream(
    engine: AsyncLLM, prompt: Any, sampling_params: Any, request_id: str, **options: Any
) -> None:
    """Refuse a bad request now. Its generator first runs after the server has sent a 200."""
    is_rendered = isinstance(prompt, dict) and "type" in prompt
    if is_rendered and sampling_params.output_kind == RequestOutputKind.DELTA:
        names = options.keys() & {"priority", "data_parallel_rank"}
        checked = {name: options[name] for name in names}
        process = engine.input_processor.process_inputs
        process(request_id, prompt, sampling_params, ("generate",), **checked)


def process_and_check(
    process: Callable[..., Any], self: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any
) -> Any:
    """Check the request once vLLM has tokenized it and filled in its defaults."""
    has_media = isinstance(prompt, dict) and prompt.get("type") == "multimodal"
    if has_media and not self.model_config.is_multimodal_model:
        refuse_media()  # vLLM would blame the size of its encoder cache.
    try:
        request = process(self, request_id, prompt, *args, **kwargs)
    except ValueError as error:  # From 0.27 vLLM answers it with a bare 500.
        if isinstance(error, VLLMValidationError):
            raise
        raise RequestError(str(error)) from error
    check_origin(request.mm_features or [])
    validation.check_request(request, self.vllm_config, validation.eos_ids_of(self))
    validation.check_message(request)
    if params := request.sampling_params:
        replace(params, "_stop_token_ids_set", frozenset(params.stop_token_ids or ()))
    return request


def put_cause(put: Callable[..., None], self: Any, output: Any) -> None:
    """Raise a failed request's cause, which the server would drop.

    For an InputStreamError, `generate` aborts the request's other choices and raises its cause.
    """
    choices = output.outputs if isinstance(output, RequestOutput) else ()
    for choice in choices:
        if choice.finish_reason == "error" and isinstance(choice.stop_reason, str):
            return put(self, InputStreamError(error_of(choice.stop_reason)))
    return put(self, output)
