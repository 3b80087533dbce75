"""vLLM's sampling parameters as the engine's."""

from typing import TYPE_CHECKING

from hpu_attn.engine.sampling import SamplingParams

if TYPE_CHECKING:
    import vllm
    from vllm.config import VllmConfig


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


def sampling_notices(config: "VllmConfig") -> list[str]:
    """For the log of an engine that starts: vLLM's options that our sampler does not have."""
    notices = []
    speculation = config.speculative_config
    if config.model_config.use_fp64_gumbel:
        notices.append("--use-fp64-gumbel has no effect: the sampler's noise is float32.")
    if speculation and speculation.rejection_sample_method != "standard":
        notices.append(
            f"rejection_sample_method={speculation.rejection_sample_method!r} has no effect: a "
            "draft is accepted exactly when it is the token that was sampled."
        )
    return notices
