"""Gives an error of /v1/responses its status, or in a stream the event of OpenAI's API."""

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any, NoReturn

from openai.types.responses import ResponseErrorEvent

from hpu_attn.vllm_plugin.versions.request_errors import check_stream

logger = logging.getLogger(__name__)

_Events = AsyncGenerator[Any, None]


def check_before_stream(route: Any, *, engine_input: Any, **options: Any) -> None:
    """Refuse a bad request while it can still get a 400."""
    check_stream(route.engine_client, engine_input, **options)


def pass_error_on(_: Callable[..., str], route: Any, e: Exception) -> NoReturn:
    """Leave the error to `stream_with_error_event`."""
    raise e


async def stream_with_error_event(
    stream: Callable[..., _Events], route: Any, *args: Any, **kwargs: Any
) -> _Events:
    """End the stream with an error event if it raises."""
    count = 0
    try:
        async with aclosing(stream(route, *args, **kwargs)) as events:
            async for event in events:
                count += 1
                yield event
    except Exception as error:
        info = route.create_error_response(error).error
        if info.code == HTTPStatus.INTERNAL_SERVER_ERROR:
            logger.exception("A stream of /v1/responses has failed.")
        is_the_servers = info.code >= HTTPStatus.INTERNAL_SERVER_ERROR
        code = "server_error" if is_the_servers else "invalid_request_error"
        fields = {"code": code, "message": info.message, "param": info.param}
        # OpenAI's client raises only if it also finds the fields under "error".
        yield ResponseErrorEvent.model_validate(
            fields | {"type": "error", "sequence_number": count, "error": fields}
        )


async def replay_until_error(replay: Callable[..., _Events], *args: Any, **kwargs: Any) -> _Events:
    """Replay a response that runs in the background, up to its error if it has one."""
    async with aclosing(replay(*args, **kwargs)) as events:
        async for event in events:
            yield event
            if event.type == "error":
                return
