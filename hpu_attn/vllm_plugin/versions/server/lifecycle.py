"""Joins the HTTP server to its engine: the health watch, a drain's 503, and the exit status."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.engine.async_llm import AsyncLLM

from hpu_attn.vllm_plugin.versions.request_errors import SHUTTING_DOWN
from hpu_attn.vllm_plugin.versions.server import (
    SECONDS_FOR_LAST_ANSWERS,
    EngineDiedError,
    access,
    health,
)
from hpu_attn.vllm_plugin.versions.server.draining import Drain
from hpu_attn.vllm_plugin.versions.server.messages import messages_error
from hpu_attn.vllm_plugin.versions.wrapping import replace


class _Admission:
    """Counts the calls that a drain has to wait for, and admits none once it has begun."""

    def __init__(self, routes: ASGIApp, drain: Drain) -> None:
        self._routes = routes
        self._drain = drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not access.is_guarded(scope):
            return await self._routes(scope, receive, send)
        self._drain.open_calls += 1  # Before the look, since another thread begins the drain.
        try:
            answer = _unavailable(scope) if self._drain.has_begun else self._routes
            return await answer(scope, receive, send)
        finally:
            self._drain.open_calls -= 1


def _unavailable(scope: Scope) -> JSONResponse:
    """It closes the connection, so that the client's next try can reach another server."""
    status = HTTPStatus.SERVICE_UNAVAILABLE
    if "/v1/messages" in scope["path"]:
        body = messages_error(SHUTTING_DOWN, status)
    else:
        error = {"message": SHUTTING_DOWN, "type": "InternalServerError", "param": None}
        body = {"error": error | {"code": status}}
    return JSONResponse(body, status, {"Connection": "close"})


def _engine_of(server: uvicorn.Server) -> AsyncLLM | None:
    """None for a server of this process that is not vLLM's."""
    state = getattr(server.config.app, "state", None)
    engine = getattr(state, "engine_client", None)
    return engine if isinstance(engine, AsyncLLM) else None


async def start_with_watch(
    start: Callable[..., Awaitable[None]], server: Any, *args: Any, **kwargs: Any
) -> None:
    if engine := _engine_of(server):
        replicas = await health.replicas_of(engine)
        engine.drain.engine_processes = [replica.process for replica in replicas]
        patience = health.Patience.of(engine.vllm_config)
        watches = [health.StallWatch(engine, replica, patience).run() for replica in replicas]
        watches.append(health.fail_once_one_ends(engine, replicas))
        server.watches = [asyncio.create_task(watch) for watch in watches]
        router = server.config.app.router
        replace(router, "middleware_stack", _Admission(router.middleware_stack, engine.drain))
    await start(server, *args, **kwargs)


async def stop_with_status(
    stop: Callable[..., Awaitable[None]], server: Any, *args: Any, **kwargs: Any
) -> None:
    """Stop the server, and raise if it stops because its engine has died."""
    engine = _engine_of(server)
    if engine is None:
        await stop(server, *args, **kwargs)
        return
    for watch in server.watches:
        watch.cancel()
    # uvicorn waits for every call. These would never get their answer, and a client may not read.
    for answer in engine.engine_core.utility_results.values():
        if not answer.done():
            answer.set_exception(engine.dead_error)
    replace(server.config, "timeout_graceful_shutdown", SECONDS_FOR_LAST_ANSWERS)
    await stop(server, *args, **kwargs)
    has_failed = engine.drain.engine_failed if engine.drain.has_begun else engine.errored
    if has_failed:
        raise EngineDiedError("The engine has died. The log above has the cause.")


def leave_signals_to_vllm(capture: Callable[..., Any], server: Any) -> Any:
    """uvicorn captures signals only for a server that is not vLLM's."""
    return nullcontext() if _engine_of(server) else capture(server)
