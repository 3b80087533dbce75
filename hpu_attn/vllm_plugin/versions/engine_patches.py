"""Our changes to vLLM's front end and engine core, which cannot be imported with the platform."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial, wraps
from http import HTTPStatus
from typing import Any

import uvicorn
from vllm.config import SchedulerConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind
from vllm.utils.system_utils import kill_process_tree
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import utils as engine_start
from vllm.v1.engine.async_llm import AsyncLLM, InputStreamError
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import RequestOutputCollector

from hpu_attn.engine.sampling import FAILURES, LOGITS_NOT_FINITE
from hpu_attn.vllm_plugin import metrics
from hpu_attn.vllm_plugin.translation import controls, validation
from hpu_attn.vllm_plugin.translation.validation import RequestError
from hpu_attn.vllm_plugin.versions import lora, models, since
from hpu_attn.vllm_plugin.versions.scheduler import corrected

ENGINE_DIED = threading.Event()  # vLLM's server returns in the same way as after a signal.
_SHUTTING_DOWN = "The server is shutting down."


def install(config: VllmConfig) -> None:
    """Patch this process, and every one that unpickles the configuration.

    vLLM calls none of the platform's hooks there before it takes requests.
    """
    config.additional_config["hpu_attn_patches"] = _patch_process()


class _Patched(str):
    """A string, since vLLM hashes the configuration as JSON."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _patch_process, ()


@cache
def _patch_process() -> _Patched:
    models.adapt_choice_of_classes()
    _wrap(SchedulerConfig, "get_scheduler_cls", lambda choose, self: corrected(choose(self)))
    _wrap(InputProcessor, "process_inputs", _process_inputs)
    _wrap(RequestOutputCollector, "put", _put)
    _wrap(AsyncLLM, "shutdown", _shutdown)
    _wrap(engine_start, "wait_for_engine_startup", _wait_for_start)
    _precede(AsyncLLM, "generate", _check_stream)
    _precede(AsyncLLM, "__init__", lambda *args, **kwargs: _patch_responses_route())
    _precede(AsyncLLM, "generate", _refuse_while_draining)
    _precede(AsyncLLM, "check_health", _fail_while_draining)
    _precede(InputProcessor, "__init__", _start_front_end)
    for engine in (AsyncLLM, LLMEngine):
        _precede(engine, "sleep", controls.check_sleep)
        _precede(engine, "collective_rpc", controls.check_rpc)
        _precede(engine, "start_profile", controls.check_profiler)
        _precede(engine, "stop_profile", controls.check_profiler)
    _wrap(EngineCore, "add_request", lora.add_request)
    for method in (lora.add_lora, lora.remove_lora, lora.pin_lora, lora.list_loras):
        setattr(EngineCore, method.__name__, method)
    _wrap(kv_cache_utils, "_gen_lora_extra_hash_keys", lambda _, request: lora.hash_keys(request))
    if not since("0.27"):
        _wrap(uvicorn.Server, "capture_signals", _leave_signals_to_vllm)
    if since("0.35"):
        # vLLM would refuse an id that has stood for other files. Our caches go by the weights.
        _wrap(LLMEngine, "_register_lora", lambda *args: None)
        for engine in (AsyncLLM, LLMEngine):
            for name in filter(partial(hasattr, engine), controls.MEMORY_CALLS):
                _precede(engine, name, partial(controls.refuse_memory_call, name))
    return _Patched("installed")


@cache
def _patch_lora_routes() -> None:
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels

    _wrap(OpenAIServingModels, "load_lora_adapter", lora.load_route)
    _wrap(OpenAIServingModels, "unload_lora_adapter", lora.unload_route)


@cache
def _patch_responses_route() -> None:
    """It calls the engine only once its stream has begun."""
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

    def check(route: Any, engine_input: Any, **options: Any) -> None:
        _check_stream(route.engine_client, engine_input, **options)

    _precede(OpenAIServingResponses, "_generate_with_builtin_tools", check)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the method, and then its arguments."""
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))


def _precede(owner: type, name: str, first: Callable[..., None]) -> None:
    def both(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return method(*args, **kwargs)

    _wrap(owner, name, both)


def _start_front_end(processor: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    metrics.export(vllm_config)
    if vllm_config.lora_config:
        _patch_lora_routes()


def _process_inputs(process: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """The platform's `validate_request` sees no model, EOS ids or tokenized bad words."""
    try:
        request = process(self, *args, **kwargs)
    except ValueError as error:  # As for a bad grammar, which vLLM 0.27 answers with a bare 500.
        if isinstance(error, VLLMValidationError):
            raise
        raise RequestError(str(error)) from error
    validation.check_request(request, self.vllm_config, validation.eos_ids_of(self))
    validation.check_message(request)
    if since("0.35") and (params := request.sampling_params):
        # vLLM makes this set before it adds the model's further EOS ids. Only a request that goes
        # to another process gets it made again.
        params._stop_token_ids_set = frozenset(params.stop_token_ids)
    return request


def _check_stream(
    engine: AsyncLLM, prompt: Any, sampling_params: Any, request_id: str, **options: Any
) -> None:
    """Refuse a bad request now. Its generator first runs after the server has sent a 200."""
    is_rendered = isinstance(prompt, dict) and "type" in prompt
    if is_rendered and sampling_params.output_kind == RequestOutputKind.DELTA:
        checked = {x: options[x] for x in ("priority", "data_parallel_rank") if x in options}
        process = engine.input_processor.process_inputs
        process(request_id, prompt, sampling_params, ("generate",), **checked)


def _put(put: Callable[..., None], self: Any, output: Any) -> None:
    """Raise a failed request's cause, which the server would drop.

    For an InputStreamError, `generate` aborts the request's other choices and raises its cause.
    """
    for choice in getattr(output, "outputs", ()):
        if choice.finish_reason == "error" and isinstance(cause := choice.stop_reason, str):
            is_the_servers = cause == FAILURES[LOGITS_NOT_FINITE]
            error = _server_error(cause) if is_the_servers else RequestError(cause)
            return put(self, InputStreamError(error))
    return put(self, output)


def _wait_for_start(wait: Callable[..., None], *args: Any) -> None:
    """Stop on a signal. vLLM would swallow it here, and its workers would finish their warm-up."""
    try:
        wait(*args)
    except KeyboardInterrupt:  # The server raises it for SIGTERM too.
        managers = (getattr(x, "engine_manager", x) for x in args)  # 0.35 passes it within another.
        for engines in (x for x in managers if isinstance(x, engine_start.CoreEngineProcManager)):
            for process in engines.processes:
                kill_process_tree(process.pid)
        raise SystemExit(130) from None


def _leave_signals_to_vllm(capture: Callable[..., Any], server: Any) -> Any:
    """On a signal uvicorn would stop answering at once, so new calls would hang during a drain."""
    is_vllms = hasattr(getattr(server.config.app, "state", None), "engine_client")
    return nullcontext() if is_vllms else capture(server)


def _shutdown(shutdown: Callable[..., None], self: Any, timeout: float | None = None) -> None:
    is_first = getattr(self, "output_handler", None) and not hasattr(self, "_is_shut_down")
    self._is_shut_down = True
    if not is_first:
        return shutdown(self, timeout)
    if self.errored:
        ENGINE_DIED.set()
    if not timeout:  # The engine may or may not report them as aborted before it is killed.
        _fail_open_requests(self)
    shutdown(self, timeout)
    return _fail_open_requests(self)


def _refuse_while_draining(engine: AsyncLLM, *args: Any, **kwargs: Any) -> None:
    """vLLM would answer a new request with a 200 and no text."""
    if hasattr(engine, "_is_shut_down"):
        raise _server_error(_SHUTTING_DOWN, HTTPStatus.SERVICE_UNAVAILABLE)


def _fail_while_draining(engine: AsyncLLM) -> None:
    """/health turns this error into a 503, which tells a load balancer to send no more."""
    if hasattr(engine, "_is_shut_down"):
        raise engine.dead_error


def _fail_open_requests(engine: AsyncLLM) -> None:
    """They would wait for ever for an engine that has stopped, and the server for them."""
    loop, outputs = engine.output_handler.get_loop(), engine.output_processor
    if outputs.has_unfinished_requests() and not loop.is_closed():
        error = _server_error(_SHUTTING_DOWN, HTTPStatus.SERVICE_UNAVAILABLE)
        loop.call_soon_threadsafe(outputs.propagate_error, InputStreamError(error))


def _server_error(message: str, status: HTTPStatus = HTTPStatus.INTERNAL_SERVER_ERROR) -> Exception:
    if since("0.35"):
        from vllm.exceptions import GenerationError
    else:
        from vllm.entrypoints.openai.engine.protocol import GenerationError

    error = GenerationError(message)
    error.status_code = status
    return error
