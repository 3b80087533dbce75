"""Patches of how vLLM takes the inputs of a pooling model, and answers for those that fail."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import torch
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.async_llm import InputStreamError
from vllm.v1.engine.exceptions import EngineGenerateError

from hpu_attn.vllm_plugin.translation.pooling_inputs import check_task
from hpu_attn.vllm_plugin.translation.validation import RequestError
from hpu_attn.vllm_plugin.versions.request_errors import RESULT_NOT_FINITE, error_of


def fail_with_causes(
    processor: Any, engine_core_outputs: Sequence[EngineCoreOutput], *args: Any, **kwargs: Any
) -> None:
    """Give a server the error of each input that has failed. Offline, a NaN is a result."""
    for output in engine_core_outputs:
        state = processor.request_states.get(output.request_id)
        if state is None or state.detokenizer is not None:  # It has gone, or it generates.
            continue
        cause = None
        if output.pooling_output is None:
            output.pooling_output = torch.empty(0)  # vLLM would take the output for one of tokens.
            is_error = output.finish_reason == FinishReason.ERROR
            cause = output.stop_reason if is_error else "The request was aborted."
        elif not output.pooling_output.isfinite().all():
            cause = RESULT_NOT_FINITE
        if cause and state.queue:
            state.queue.put(InputStreamError(error_of(cause)))


async def encode_or_raise_cause(
    encode: Callable[..., AsyncIterator[Any]], *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    """Do for `encode` what vLLM's `generate` does with an InputStreamError."""
    try:
        async for output in encode(*args, **kwargs):
            yield output
    except EngineGenerateError as error:
        if isinstance(error.__cause__, InputStreamError):
            raise error.__cause__.cause from None
        raise


def check_offline_call(llm: Any, prompts: Any, *args: Any, **kwargs: Any) -> None:
    if task := kwargs.get("pooling_task"):
        check_task(task, llm.model_config)
    for prompt in prompts if isinstance(prompts, Sequence) else [prompts]:
        if isinstance(prompt, dict) and any(prompt.get("token_type_ids") or ()):
            raise RequestError(
                "vLLM would drop this prompt's token_type_ids. Give a pair of texts to LLM.score."
            )
