"""Refuses a bad request in the front end, since an error within a step ends the whole engine."""

from collections.abc import Collection
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

from vllm.exceptions import VLLMValidationError

from hpu_attn.errors import InputError

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

_INT64_END = 2**63


class RequestError(VLLMValidationError, InputError):
    """A request cannot be served. vLLM 0.27 answers a plain ValueError with a 500, not a 400."""


@cache
def check_token_ids_of_all_requests() -> None:
    """Make vLLM's input processor check each request that it builds.

    The platform's `validate_request` cannot do this. It is not told the model, and it runs before
    vLLM adds the EOS ids and tokenizes the bad words.
    """
    from vllm.v1.engine.input_processor import InputProcessor

    process_inputs = InputProcessor.process_inputs

    @wraps(process_inputs)
    def checked(self: InputProcessor, *args: Any, **kwargs: Any) -> "EngineCoreRequest":
        request = process_inputs(self, *args, **kwargs)
        _check_token_ids(request, self.model_config.get_vocab_size(), _eos_ids(self))
        return request

    InputProcessor.process_inputs = checked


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
