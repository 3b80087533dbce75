"""Refuses a bad request before a step, since an error within one ends the whole engine."""

from collections.abc import Collection, Set
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from vllm.exceptions import VLLMValidationError

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.config import sampler_config_of
from hpu_attn.vllm_plugin.translation.params import sampling_params
from hpu_attn.vllm_plugin.translation.pooling_inputs import check_pooling_input
from hpu_attn.vllm_plugin.versions.options import missing_parameters
from hpu_attn.vllm_plugin.versions.wrapping import overrides

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import VllmConfig
    from vllm.v1.engine import EngineCoreRequest

_INT64_END = 2**63


@overrides()
class RequestError(VLLMValidationError, InputError):
    """A request cannot be served. From 0.27 vLLM answers a plain ValueError with a 500."""


def check_params(params: Any) -> None:
    """Check what vLLM would ignore or trip over as it builds the request."""
    if missing := [name for name, is_set in missing_parameters(params) if is_set]:
        raise RequestError(f"hpu_attn does not support {' or '.join(missing)}.")
    for word in getattr(params, "bad_words", None) or ():
        if word.isspace():
            raise RequestError(f"The bad word {word!r} is only white space. Use logit_bias for it.")


def check_request(request: Any, config: "VllmConfig", eos_ids: Set[int] = frozenset()) -> None:
    """`request` is vLLM's, in the front end or in the scheduler."""
    if request.pooling_params:
        try:
            return check_pooling_input(request, config.model_config)
        except InputError as error:
            raise RequestError(str(error)) from None
    sampler = sampler_config_of(config)
    params = request.sampling_params
    _check_token_ids(request, sampler.vocab_size, eos_ids)
    length = len(request.prompt_token_ids)
    most = config.model_config.max_model_len
    # vLLM stops no request before its min_tokens, so this one would stand still at the limit.
    if not 0 < length <= most - max(1, params.min_tokens):
        raise RequestError(
            f"A prompt of {length} tokens with min_tokens={params.min_tokens} cannot be served. "
            f"It needs at least one token, and room for its output within max_model_len={most}."
        )
    if params.prompt_logprobs is not None and request.resumable:
        raise RequestError("prompt_logprobs does not work with streaming input. Leave it out.")
    if params.prompt_logprobs is not None and not params.skip_reading_prefix_cache:
        raise RequestError(
            "prompt_logprobs needs every token of the prompt computed. Leave out "
            "skip_reading_prefix_cache=False."
        )
    try:
        sampling_params(params).check(sampler)
    except InputError as error:
        raise RequestError(str(error)) from None


def check_message(request: "EngineCoreRequest") -> None:
    """Check that the engine can read the request. One that it cannot ends the thread that reads."""
    try:
        # The prompt is checked apart, since some releases send it as an array.
        msgspec.msgpack.decode(_encode(request.prompt_token_ids), type=list[int])
        rest = msgspec.structs.replace(request, prompt_token_ids=None, mm_features=None)
        _decoder().decode(_encode(rest))
    except msgspec.ValidationError as error:
        raise RequestError(f"The request has a value of the wrong type. {error}.") from None
    except (OverflowError, UnicodeError):
        for part in (request.sampling_params or request.pooling_params, request):
            for name, value in msgspec.structs.asdict(part).items():
                try:
                    _encode(value)
                except (OverflowError, UnicodeError):
                    raise RequestError(
                        f"{name}={value!a} holds a number of over 64 bits, or text that is not "
                        "valid Unicode."
                    ) from None
        raise


def eos_ids_of(processor: Any) -> set[int]:
    """The ids that vLLM's input processor adds to the stop ids: the tokenizer's and model's."""
    configured = processor.generation_config_fields.get("eos_token_id")
    ids = configured if isinstance(configured, list) else [configured]
    of_tokenizer = getattr(processor.tokenizer, "eos_token_id", None)
    return {id for id in (*ids, of_tokenizer) if id is not None}


def _encode(value: Any) -> bytes:
    """An engine in the caller's process takes NumPy's numbers, and any object in `extra_args`."""
    return msgspec.msgpack.encode(
        value, enc_hook=lambda x: x.item() if isinstance(x, np.generic) else repr(x)
    )


@cache
def _decoder() -> Any:
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.serial_utils import MsgpackDecoder

    return MsgpackDecoder(EngineCoreRequest)


def _check_token_ids(request: Any, vocab_size: int, eos_ids: Set[int]) -> None:
    """Check the ids that vLLM checks against the tokenizer, which may be larger, or not at all.

    vLLM itself holds `logit_bias` and `logprob_token_ids` to the model's vocabulary.
    """

    def check(
        where: str, ids: Collection[int], end: int = vocab_size, way_out: str = "Remove it."
    ) -> None:
        if ids and (min(ids) < 0 or max(ids) >= end):
            id = next(id for id in ids if not 0 <= id < end)
            raise RequestError(
                f"Token id {id} in {where} is outside the model's vocabulary, whose ids run from 0 "
                f"to {vocab_size - 1}. {way_out}"
            )

    params: SamplingParams = request.sampling_params
    check("prompt", request.prompt_token_ids, way_out="Use the model's own tokenizer.")
    check("allowed_token_ids", params.allowed_token_ids or ())
    if params.bad_words and params.bad_words_token_ids is None:
        raise RequestError(
            "bad_words needs a tokenizer. Leave it out, or start without --skip-tokenizer-init."
        )
    for word in params.bad_words_token_ids or ():
        check("bad_words", word, way_out="Remove the word, which the model cannot produce.")
    # Only min_tokens indexes the logits by stop id. Without it, another model's id never matches.
    stop_end = vocab_size if params.min_tokens else _INT64_END
    check("stop_token_ids", params.all_stop_token_ids - eos_ids, stop_end)
    if params.min_tokens:
        way_out = "Leave out min_tokens, or correct eos_token_id in the model's files."
        check("the model's EOS ids", eos_ids, way_out=way_out)
