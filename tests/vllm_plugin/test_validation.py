"""What the engine could not serve is refused before it gets there."""

from functools import cache

import pytest

from hpu_attn.vllm_plugin.versions import since
from tests.models import GPT2, VOCABULARY

LAST = VOCABULARY - 1


@pytest.fixture(scope="module")
def submit(tiny_model, tmp_path_factory):
    """Runs vLLM's input processor. The tokenizer has 50,257 tokens, and the model 256."""
    from transformers import AutoTokenizer
    from vllm import EngineArgs, SamplingParams
    from vllm.v1.engine.input_processor import InputProcessor

    folder = str(tmp_path_factory.mktemp("tokenizer"))
    AutoTokenizer.from_pretrained(GPT2, eos_token="#").save_pretrained(folder)  # The model has it.

    @cache
    def processor(tokenizer, **changes):
        arguments = {"tokenizer": folder} if tokenizer else {"skip_tokenizer_init": True}
        return InputProcessor(EngineArgs(tiny_model(**changes), **arguments).create_engine_config())

    def run(tokenizer, prompt=(5, 6), model=(), request=(), **params):
        inputs = {"type": "token", "prompt_token_ids": list(prompt)}
        process = processor(tokenizer, **dict(model)).process_inputs
        return process("id", inputs, SamplingParams(**params), ("generate",), **dict(request))

    return run


def refused(match):
    """With an error that this release of vLLM answers with an HTTP 400."""
    from vllm.exceptions import VLLMValidationError

    is_400 = ValueError if issubclass(VLLMValidationError, ValueError) else VLLMValidationError
    return pytest.raises(is_400, match=match)


FIELDS = {
    "prompt": lambda id: {"prompt": [5, id, 6]},
    "stop_token_ids": lambda id: {"stop_token_ids": [5, id], "min_tokens": 2},
    "allowed_token_ids": lambda id: {"allowed_token_ids": [5, id]},
    "logit_bias": lambda id: {"logit_bias": {5: 1, id: 1}},
    "logprob_token_ids": lambda id: {"logprob_token_ids": [5, id]},
}


@pytest.mark.parametrize("tokenizer", [False, True])
@pytest.mark.parametrize("field", FIELDS)
def test_an_id_outside_the_models_vocabulary_is_refused_by_name(submit, field, tokenizer):
    for id in (0, LAST):
        submit(tokenizer, **FIELDS[field](id))
    for id in (-1, VOCABULARY, 999, 2**70):
        with refused(rf"(?<![\d-]){id}\b"):
            submit(tokenizer, **FIELDS[field](id))


def test_a_stop_id_of_another_model_is_harmless_without_min_tokens(submit):
    if since("0.30"):  # vLLM itself then refuses it.
        with refused(r"\[999\] in stop_token_ids"):
            submit(False, stop_token_ids=[999])
        return
    assert 999 in submit(False, stop_token_ids=[999]).sampling_params.stop_token_ids
    for id in (-1, 2**70):
        with refused(f"Token id {id} in stop_token_ids"):
            submit(False, stop_token_ids=[id])


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_models_own_bad_eos_id_is_refused_only_with_min_tokens(submit, ignore_eos):
    options = {"model": {"eos_token_id": 300}, "ignore_eos": ignore_eos}
    submit(False, **options)
    with refused("Token id 300 in the model's EOS ids.*Leave out min_tokens"):
        submit(False, min_tokens=2, **options)


def test_bad_words_need_a_tokenizer_and_tokens_that_the_model_has(submit):
    with refused(r"Token id \d+ in bad_words"):
        submit(True, bad_words=["Paris"])
    with refused("bad_words needs a tokenizer"):
        submit(False, bad_words=["Paris"])
    submit(True, bad_words=["\x01"])


def test_prompt_logprobs_cannot_come_from_the_prefix_cache(submit):
    submit(False, prompt_logprobs=1)
    with refused("Leave out skip_reading_prefix_cache=False"):
        submit(False, prompt_logprobs=1, skip_reading_prefix_cache=False)


def test_each_engine_of_a_process_has_its_own_vocabulary(submit):
    submit(False)
    submit(False, [300], model={"vocab_size": 512})
    with refused("Token id 300 (in prompt|is out of vocabulary)"):
        submit(False, [300])


# Our sampler reads the first of these, and vLLM's front end or scheduler serves the others.
SERVED = """temperature top_k top_p min_p presence_penalty frequency_penalty repetition_penalty seed
logit_bias allowed_token_ids bad_words min_tokens stop_token_ids logprobs logprob_token_ids
prompt_logprobs n stop ignore_eos max_tokens flat_logprobs detokenize skip_special_tokens
spaces_between_special_tokens include_stop_str_in_output output_kind skip_clone stream_interval
output_text_buffer_length structured_outputs extra_args skip_reading_prefix_cache
repetition_detection routed_experts_prompt_start"""
REFUSED = {
    "thinking_token_budget": 5,
    "watermarking": True,
    "prompt_logprob_token_ids": [[5]],
    "prompt_logprob_start": 1,
    "trace_decode_token_ids": [5],
}


def test_each_sampling_parameter_of_this_release_is_served_or_refused_by_name():
    from vllm import SamplingParams
    from vllm.platforms import current_platform

    names = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    others = names - set(SERVED.split())
    if not since("0.35"):  # There it is on by default, and means the engine's, which is refused.
        others -= {"watermarking"}
    assert others <= REFUSED.keys()
    assert "thinking_token_budget" in others
    for name in others:
        with refused(f"does not support {name}"):
            current_platform.validate_request({}, SamplingParams(**{name: REFUSED[name]}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 2**64}, f"seed={2**64}"),
        ({"seed": 1.5}, "wrong type.*seed"),
        ({"max_tokens": 2.5}, "wrong type.*max_tokens"),
        ({"max_tokens": 2**70}, f"max_tokens={2**70}"),
        ({"prompt": [5.5]}, "wrong type.*float"),
        ({"request": {"priority": -(2**70)}}, f"priority={-(2**70)}"),
        ({"min_tokens": 255, "max_tokens": 300}, "min_tokens=255.*max_model_len=256"),
        ({"min_tokens": 255, "max_tokens": None}, "min_tokens.*255"),
        ({"prompt_logprobs": 1, "request": {"resumable": True}}, "streaming input"),
    ],
)
def test_a_number_that_would_stop_the_engine_or_the_request_is_refused(submit, options, message):
    submit(False, seed=2**64 - 1, min_tokens=254, max_tokens=None)
    with refused(message):
        submit(False, **options)
