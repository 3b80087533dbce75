"""Gives /v1/messages the errors and stop reasons of Anthropic's API, as vLLM does from 0.35."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

_Chunks = AsyncGenerator[str, None]
_ERROR_TYPES: dict[int, str] = {
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.NOT_IMPLEMENTED: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


def messages_error(message: str, status: int) -> dict[str, Any]:
    """The body of an error, which is also the data of an error event."""
    return {"type": "error", "error": {"type": _error_type(status), "message": message}}


def _error_type(status: int) -> str:
    return _ERROR_TYPES.get(status, "invalid_request_error")


def _stop_reason_of_call(reason: str) -> str:
    """After a call that `tool_choice` has forced, vLLM would not tell the client to run it."""
    return "tool_use" if reason == "end_turn" else reason


async def answer_with_status(
    answer: Callable[..., Awaitable[Any]], route: Any, *args: Any, **kwargs: Any
) -> Any:
    """Give an error its own status and type, and a forced tool call its stop reason."""
    try:
        result = await answer(route, *args, **kwargs)
    except Exception as error:
        result = route.create_error_response(error)
        if result.error.code == HTTPStatus.INTERNAL_SERVER_ERROR:
            raise
    if info := getattr(result, "error", None):
        info.type = _error_type(info.code)
    elif any(block.type == "tool_use" for block in getattr(result, "content", ())):
        result.stop_reason = _stop_reason_of_call(result.stop_reason)
    return result


async def convert_stream(
    convert: Callable[..., _Chunks], route: Any, generator: _Chunks
) -> _Chunks:
    """Turn the chat stream's error into an error event, and correct the stop reason."""
    error = None

    async def until_error() -> _Chunks:
        nonlocal error
        async for chunk in generator:
            if chunk.startswith('data: {"error":'):
                error = _data_of(chunk)["error"]
                return
            yield chunk

    has_call = False
    async with aclosing(generator), aclosing(convert(route, until_error())) as events:
        async for event in events:
            if event.startswith("event: content_block_start"):
                has_call |= _data_of(event)["content_block"]["type"] == "tool_use"
            if has_call and event.startswith("event: message_delta"):
                data = _data_of(event)
                data["delta"]["stop_reason"] = _stop_reason_of_call(data["delta"]["stop_reason"])
                yield _event_of(data)
            else:
                yield event
    if error:
        yield _event_of(messages_error(error["message"], error["code"]))


def _data_of(event: str) -> dict[str, Any]:
    return json.loads(event.partition("data: ")[2])


def _event_of(data: dict[str, Any]) -> str:
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"
