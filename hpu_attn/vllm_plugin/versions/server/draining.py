"""Lets an engine's open requests finish when it shuts down, and fails those that do not."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM, InputStreamError
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from hpu_attn.vllm_plugin.versions.request_errors import SHUTTING_DOWN, error_of
from hpu_attn.vllm_plugin.versions.wrapping import add

_SECONDS_TO_CLOSE = 5  # for the engine, once it has no requests


@dataclass
class Drain:
    """How far an AsyncLLM is with its shutdown. Each has one as its `drain`."""

    # One for each replica. Only an HTTP server sets them.
    engine_processes: list[psutil.Process] = field(default_factory=list)
    open_calls: int = 0  # HTTP calls that were admitted and are not fully answered
    has_begun: bool = False
    is_over: bool = False  # No further request reaches the engine.
    engine_failed: bool = False


def add_drain(engine: AsyncLLM, *args: Any, **kwargs: Any) -> None:
    add(engine, "drain", Drain())


def drain_and_shut_down(
    shutdown: Callable[..., None], engine: AsyncLLM, timeout: float | None = None
) -> None:
    """Wait for the admitted calls, shut the engine down, and fail what is still open."""
    drain: Drain = engine.drain
    if drain.has_begun or not getattr(engine, "output_handler", None):
        return shutdown(engine, timeout)
    drain.has_begun = True
    drain.engine_failed = engine.errored
    if drain.engine_processes and timeout:
        deadline = time.monotonic() + timeout
        _wait_for_calls(engine, deadline)
        drain.engine_failed |= _has_failed(engine)
        seconds_left = 0 if drain.engine_failed else deadline - time.monotonic()
        timeout = max(seconds_left, _SECONDS_TO_CLOSE)
    drain.is_over = True
    # Without a server the engine itself drains. Without a timeout it may or may not report its
    # requests as aborted before it is killed.
    if drain.engine_processes or not timeout:
        _fail_open_requests(engine)
    shutdown(engine, timeout)
    return _fail_open_requests(engine)


def _wait_for_calls(engine: AsyncLLM, deadline: float) -> None:
    """vLLM's server shuts the engine down from a thread, so its event loop goes on meanwhile."""
    while engine.drain.open_calls or engine.output_processor.has_unfinished_requests():
        if engine.errored or not _any_replica_runs(engine) or time.monotonic() > deadline:
            return
        time.sleep(0.05)


def _any_replica_runs(engine: AsyncLLM) -> bool:
    return any(process.is_running() for process in engine.drain.engine_processes)


def _has_failed(engine: AsyncLLM) -> bool:
    """An engine that got the signal too, as under Ctrl-C, ends by itself with a status of 0."""
    launched = engine.engine_core.resources.engine_manager
    # With several API servers, their parent launches the engines.
    if _any_replica_runs(engine) or not launched:
        return engine.errored
    return any(child.exitcode != 0 for child in launched.processes)


def _fail_open_requests(engine: AsyncLLM) -> None:
    """They would wait for ever for an engine that has stopped, and the server for them."""
    loop = engine.output_handler.get_loop()
    outputs = engine.output_processor
    if outputs.has_unfinished_requests() and not loop.is_closed():
        error = InputStreamError(error_of(SHUTTING_DOWN))
        loop.call_soon_threadsafe(outputs.propagate_error, error)


def refuse_after_drain(engine: AsyncLLM, *args: Any, **kwargs: Any) -> None:
    if engine.drain.is_over:
        raise error_of(SHUTTING_DOWN)


def fail_while_draining(engine: AsyncLLM) -> None:
    """/health turns this error into a 503, which tells a load balancer to send no more."""
    if engine.drain.has_begun:
        raise engine.dead_error


def reject_with_cause(_: Callable[..., bool], core: EngineCoreProc, request: Any) -> bool:
    """Fail a request that reaches an engine which drains. Returns whether it did."""
    if core.is_running():
        return False
    output = EngineCoreOutput(
        request.request_id, [], finish_reason=FinishReason.ERROR, stop_reason=SHUTTING_DOWN
    )
    core.output_queue.put_nowait((request.client_index, EngineCoreOutputs(outputs=[output])))
    return True


def shield_workers(core: EngineCoreProc) -> None:
    """Have the workers ignore signals, so that they serve a drain.

    From here on the engine ends them itself. Those of other nodes have only signals to go by.
    """
    config = core.vllm_config
    has_own_workers = isinstance(core.model_executor, MultiprocExecutor)
    if config.shutdown_timeout and has_own_workers and config.parallel_config.nnodes == 1:
        core.model_executor.collective_rpc("ignore_signals")
