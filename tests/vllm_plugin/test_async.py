"""Asynchronous scheduling gives the synchronous run's tokens, whatever befalls a request."""

import pytest

from hpu_attn.vllm_plugin.versions import since
from tests.engines import vllm_metric
from tests.models import GPT2, random_prompts
from tests.pool.pooled import pool

PROMPTS = random_prompts([3, 40, 1, 22, 9, 30, 5, 14], shared=16)
PADDED = {"VLLM_ENABLE_BUCKETING": "true", "HPU_ATTN_PROFILE": "gaudi3", "VLLM_DEFRAG": "true"}
CROWDED = {"num_gpu_blocks_override": 20, "tokenizer": GPT2, "skip_tokenizer_init": False}
ABORTED, KEPT_OF_ABORTED = "7", 3


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(vocab_size=50257)


def run_requests(running):
    """Each request's tokens and why it ended. One is aborted while it runs."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    kinds = [
        {},
        {"temperature": 1, "seed": 1, "repetition_penalty": 1.3},
        {"stop": ["ing", "er"]},
        {"structured_outputs": StructuredOutputsParams(regex="[a-c]{30}[0-9]{9}")},
        {"temperature": 1, "seed": 2, "stop": ["s"], "min_tokens": 4},
        {"temperature": 1, "seed": 3, "structured_outputs": StructuredOutputsParams(regex=r"\d+")},
        {"logprobs": 2, "frequency_penalty": 1},
        {},
    ]
    engine, results = running.llm.llm_engine, {}
    for i, (prompt, kind) in enumerate(zip(PROMPTS, kinds, strict=True)):
        params = SamplingParams(**{"temperature": 0, "max_tokens": 30} | kind)
        engine.add_request(str(i), {"prompt_token_ids": prompt}, params)
    while engine.has_unfinished_requests():
        for result in engine.step():
            [output] = result.outputs
            results[result.request_id] = list(output.token_ids), output.stop_reason
            if result.request_id == ABORTED and len(output.token_ids) >= KEPT_OF_ABORTED:
                results[ABORTED] = list(output.token_ids[:KEPT_OF_ABORTED]), "aborted"
                engine.abort_request([ABORTED])
    assert vllm_metric(running, "vllm:num_preemptions") > 0
    return results


def is_asynchronous(running):
    return running.llm.llm_engine.vllm_config.scheduler_config.async_scheduling


@pytest.fixture(scope="module")
def expected(engine, model):
    with engine(model, async_scheduling=False, **CROWDED) as running:
        assert not is_asynchronous(running)
        results = run_requests(running)
    assert {results["2"][1], results["4"][1], results[ABORTED][1]} <= {"ing", "er", "s", "aborted"}
    return results


def test_an_eos_id_that_only_the_model_names_ends_a_request(engine, model):
    with engine(model, **CROWDED) as running:  # The tokenizer's is 50256.
        [completion] = running.generate(["Hello"], allowed_token_ids=[2], max_tokens=4)
    assert completion.token_ids == [2]


@pytest.mark.parametrize(("flags", "ranks"), [({}, 1), (PADDED, 1), (PADDED, 2)])
def test_it_is_the_default_and_changes_no_token(engine, model, expected, flags, ranks):
    with engine(model, flags, tensor_parallel_size=ranks, **CROWDED) as running:
        assert is_asynchronous(running)
        assert run_requests(running) == expected


def test_the_pool_changes_no_token(engine, model, expected, tmp_path):
    for saved_before in (False, True):
        with engine(model, PADDED, **CROWDED | pool(tmp_path)) as running:
            assert is_asynchronous(running)
            assert run_requests(running) == expected
            assert running.pool_counters()["hit_blocks" if saved_before else "saved_bytes"] > 0


@pytest.mark.parametrize(
    "options",
    [
        {"pipeline_parallel_size": 2, "async_scheduling": True},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    ],
)
def test_pipeline_stages_and_drafts_turn_it_off_and_say_so_once(tiny_model, caplog, options):
    from vllm import EngineArgs

    config = EngineArgs(tiny_model(), skip_tokenizer_init=True, **options).create_engine_config()
    assert not config.scheduler_config.async_scheduling
    is_ours_to_say = since("0.35") or "speculative_config" not in options
    assert caplog.text.count("is turned off") == is_ours_to_say
