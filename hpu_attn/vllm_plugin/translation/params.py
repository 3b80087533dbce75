"""vLLM's sampling parameters as the engine's."""

from typing import TYPE_CHECKING

from hpu_attn.engine.sampling import SamplingParams

if TYPE_CHECKING:
    import vllm


def sampling_params(params: "vllm.SamplingParams") -> SamplingParams:
    return SamplingParams(
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
        logit_bias=params.logit_bias or {},
        allowed_token_ids=params.allowed_token_ids or (),
        bad_words=params.bad_words_token_ids or (),
        min_tokens=params.min_tokens,
        stop_token_ids=sorted(params.all_stop_token_ids),
        seed=params.seed,
        logprobs=params.logprobs,
        logprob_token_ids=params.logprob_token_ids or (),
        prompt_logprobs=params.prompt_logprobs,
    )
