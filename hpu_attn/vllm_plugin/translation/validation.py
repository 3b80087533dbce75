"""Refuses a bad request in the front end, since an error within a step ends the whole engine."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from vllm.exceptions import VLLMValidationError

from hpu_attn.errors import InputError
from hpu_attn.vllm_plugin.translation.config import sampler_config_of
from hpu_attn.vllm_plugin.translation.params import sampling_params

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

_INT64_END = 2**63


class RequestError(VLLMValidationError, InputError):
    """A request cannot be served. vLLM 0.27 answers a plain ValueError with a 500, not a 400."""


def check_request(processor: Any, request: "EngineCoreRequest") -> None:
    """`processor` is vLLM's input processor, which has just built the request."""
    config, params = sampler_config_of(processor.vllm_config), request.sampling_params
    _check_token_ids(request, config.vocab_size, _eos_ids(processor))
    if params.prompt_logprobs is not None and not params.skip_reading_prefix_cache:
        raise RequestError(
            "prompt_logprobs needs every token of the prompt computed. Leave out "
            "skip_reading_prefix_cache=False."
        )
    try:
        sampling_params(params).check(config)
    except InputError as error:
        raise RequestError(str(error)) from None


def _eos_ids(processor: Any) -> set[int]:
    """The ids that vLLM adds to every request's stop ids, from the tokenizer and the model."""
    configured = processor.generation_config_fields.get("eos_token_id")
    ids = configured if isinstance(configured, list) else [configured]
    of_tokenizer = getattr(processor.tokenizer, "eos_token_id", None)
    return {id for id in (*ids, of_tokenizer) if id is not None}


def _check_token_ids(request: "EngineCoreRequest", vocab_size: int, eos_ids: set[int]) -> None:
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
