"""Gives an error of /v1/responses its status, or in a stream the event of OpenAI's API."""

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any, NoReturn

from openai.types.responses import ResponseErrorEvent
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

from hpu_attn.vllm_plugin.versions.request_errors import check_stream
from hpu_attn.vllm_plugin.versions.wrapping import precede, wrap

logger = logging.getLogger(__name__)

_Events = AsyncGenerator[Any, None]


def install() -> None:
    route = OpenAIServingResponses
    precede(route, "_generate_with_builtin_tools", _check)
    wrap(route, "_convert_generation_error_to_streaming_response", _pass_error_on)
    wrap(route, "responses_stream_generator", _stream)
    wrap(route, "responses_background_stream_generator", _replay)


def _check(route: Any, *, engine_input: Any, **options: Any) -> None:
    """The route calls the engine only once its stream has begun."""
    check_stream(route.engine_client, engine_input, **options)


def _pass_error_on(_: Callable[..., str], route: Any, e: Exception) -> NoReturn:
    """vLLM would make a chat stream's error of it, which is no event of this API."""
    raise e


async def _stream(stream: Callable[..., _Events], route: Any, *args: Any, **kwargs: Any) -> _Events:
    """Any exception would tear the connection."""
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


async def _replay(replay: Callable[..., _Events], *args: Any, **kwargs: Any) -> _Events:
    """The reader of a response that runs in the background would wait for more after an error."""
    async with aclosing(replay(*args, **kwargs)) as events:
        async for event in events:
            yield event
            if event.type == "error":
                return
