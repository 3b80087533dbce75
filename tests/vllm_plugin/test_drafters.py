"""Draft heads and draft models under vLLM's scheduler."""

import json
from unittest.mock import patch

import pytest
import torch

from tests.drafters import (
    HEADS,
    best_allowed,
    check_acceptance,
    draft_metrics,
    narrow_greedy,
    save_head,
    speculation,
)
from tests.engines import check_greedy, counters, vllm_metric
from tests.hybrids import save_hybrid
from tests.mixtures import MIXTURES
from tests.models import DISTILGPT2, GPT2, assert_greedy, random_prompts, reference_logprobs
from tests.pool.pooled import pool

[PROMPT] = random_prompts([41])
# No prompt comes near the end of a hybrid's block, where steps have no drafts.
WITHOUT_CHECKPOINTS = {"enable_prefix_caching": False}
WINDOWED = {"kind": "gpt_oss"} | MIXTURES["gpt-oss"][1]
WINDOWED["layer_types"] = ["sliding_attention", "full_attention"] * 2


def worker_of(engine):
    return engine.llm.llm_engine.model_executor.driver_worker.worker


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    saved = {}

    def head(name):
        if name not in saved:
            saved[name] = save_head(tmp_path_factory.mktemp("head"), name)
        return saved[name]

    return head


@pytest.mark.parametrize("name", HEADS)
def test_a_heads_logits_and_vllms_metrics_are_the_oracles(engine, heads, name):
    head = heads(name)
    with engine(head.model, **head.arguments, **WITHOUT_CHECKPOINTS) as running:
        assert running.llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        drafter = worker_of(running).drafter
        found = []
        original = drafter.logits

        def logits(hidden_states):
            found.append(original(hidden_states))
            return found[-1]

        with patch.object(drafter, "logits", logits):
            steps = check_acceptance(running, head, PROMPT)
    expected = torch.stack([row for rows, _ in steps for row in rows])
    torch.testing.assert_close(torch.cat(found)[: len(expected)], expected, atol=2e-3, rtol=0)


def assert_narrow_greedy(model, prompts, outputs):
    for prompt, output in zip(prompts, outputs, strict=True):
        logprobs = reference_logprobs(model, prompt + output[:-1])[len(prompt) - 1 :]
        assert output == [best_allowed(row) for row in logprobs]


@pytest.mark.parametrize("name", ["EAGLE-3", "Qwen3.5"])
def test_two_ranks_accept_the_drafts_that_the_oracle_has_right(engine, heads, name):
    head = heads(name)
    arguments = head.arguments | WITHOUT_CHECKPOINTS
    with engine(head.model, tensor_parallel_size=2, **arguments) as running:
        check_acceptance(running, head, PROMPT)


@pytest.mark.parametrize(
    ("name", "changes", "arguments"),
    [
        ("DeepSeek V3", {}, {"num_gpu_blocks_override": 17}),
        ("GLM-4.5", {}, {"num_gpu_blocks_override": 17, "async_scheduling": False}),
        ("Qwen3.5", {}, {"num_gpu_blocks_override": 16, "block_size": 16}),
        ("EAGLE-3", WINDOWED, {"num_gpu_blocks_override": 60}),
    ],
)
def test_hits_preemption_and_the_contexts_end_change_no_token(
    engine, tmp_path, name, changes, arguments
):
    head = save_head(tmp_path, name, **changes)
    prompts = random_prompts([3, 14, 1, 22, 9, 5], shared=33)
    with engine(head.model, max_model_len=96, **head.arguments, **arguments) as running:
        outputs = narrow_greedy(running, prompts, 96)
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert vllm_metric(running, "vllm:prefix_cache_hits") > 0
        assert draft_metrics(running)["accepted_tokens"] > 20
        # Later requests go on from the blocks and states that steps with drafts have left.
        follow_ups = [prompt + output[:30] for prompt, output in zip(prompts, outputs, strict=True)]
        check_greedy(running, head.model, follow_ups[::-1], 4)
    assert_narrow_greedy(head.model, prompts, outputs)
    assert {len(a) + len(b) for a, b in zip(prompts, outputs, strict=True)} == {96}


def test_ngrams_draft_for_a_hybrid_too(engine, tmp_path):
    model = save_hybrid(tmp_path, "Granite 4.0-H", mamba_d_state=4)
    ngrams = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    prompts = random_prompts([3, 14, 22], shared=17)
    with engine(model, block_size=16, speculative_config=ngrams | {"prompt_lookup_min": 1}) as ours:
        outputs = narrow_greedy(ours, prompts, 40)
        metrics = draft_metrics(ours)
    assert_narrow_greedy(model, prompts, outputs)
    assert 0 < metrics["accepted_tokens"] < metrics["draft_tokens"]


def sampled(engine, prompts, **sampling):
    from vllm import SamplingParams

    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    params = [
        SamplingParams(max_tokens=40, ignore_eos=True, seed=seed, logprobs=2, **sampling)
        for seed in range(len(prompts))
    ]
    outputs = [result.outputs[0] for result in engine.llm.generate(inputs, params, use_tqdm=False)]
    logprobs = [x.logprob for output in outputs for row in output.logprobs for x in row.values()]
    return [output.token_ids for output in outputs], logprobs


def test_a_model_that_drafts_for_itself_has_its_drafts_accepted_also_when_it_samples(
    engine, tiny_model
):
    model = tiny_model()
    prompts = random_prompts([3, 30, 1, 22], shared=16)
    settings = [
        {"temperature": 0},
        {"temperature": 1.2},
        {"temperature": 1.5, "top_p": 0.9, "top_k": 50, "frequency_penalty": 1.0},
    ]
    with engine(model) as alone:
        expected = [sampled(alone, prompts, **sampling) for sampling in settings]
    with engine(model, **speculation("draft_model", model)) as drafting:
        for sampling, (tokens, logprobs) in zip(settings, expected, strict=True):
            before = draft_metrics(drafting)
            found = sampled(drafting, prompts, **sampling)
            assert found == (tokens, pytest.approx(logprobs, abs=1e-3))
            metrics = draft_metrics(drafting) - before
            assert metrics["accepted_tokens"] >= 0.98 * metrics["draft_tokens"] > 100


def test_the_engine_stops_drafts_that_do_not_pay(engine, tiny_model):
    """A draft of the model's own costs as much as the token that it saves."""
    model = tiny_model()
    config = {"method": "draft_model", "model": model, "num_speculative_tokens": 3}
    with engine(model, speculative_config=config) as running:
        check_greedy(running, model, [PROMPT], 60)
        assert 0 < draft_metrics(running)["drafts"] <= 3


def test_distilgpt2_drafts_for_gpt2_with_and_without_a_grammar(engine):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    schema = {"type": "object", "properties": {"name": {"enum": ["Paris", "Rome"]}}}
    schema |= {"required": ["name"], "additionalProperties": False}
    grammars = [None, {"regex": r"( [a-z]{1,8}){9}\."}, {"json": schema}]
    params = [
        SamplingParams(
            temperature=0,
            max_tokens=24,
            structured_outputs=grammar and StructuredOutputsParams(**grammar),
        )
        for grammar in grammars
    ]
    prompts = ["The capital of France is a city that", "He said that", 'As JSON: {"name": "Rome"}']
    arguments = {"skip_tokenizer_init": False, "max_model_len": 64}
    arguments["structured_outputs_config"] = {"backend": "xgrammar", "disable_any_whitespace": True}
    with engine(GPT2, **arguments) as alone:
        expected = alone.llm.generate(prompts, params, use_tqdm=False)
    with engine(GPT2, **arguments, **speculation("draft_model", DISTILGPT2)) as drafting:
        found = drafting.llm.generate(prompts, params, use_tqdm=False)
        metrics = draft_metrics(drafting)
    tokens = [list(result.outputs[0].token_ids) for result in found]
    assert tokens == [list(result.outputs[0].token_ids) for result in expected]
    assert_greedy(GPT2, [found[0].prompt_token_ids], tokens[:1], 24)
    assert json.loads(found[2].outputs[0].text)["name"] in ("Paris", "Rome")
    assert metrics["accepted_tokens"] > metrics["draft_tokens"] / 5


def tokens_computed(engine, prompt):
    before = counters(engine)["tokens"]
    narrow_greedy(engine, [prompt], 1)
    return counters(engine)["tokens"] - before


@pytest.mark.parametrize("name", ["EAGLE-3", "Qwen3.5"])
def test_the_pool_holds_a_heads_keys_apart_from_the_plain_models(engine, heads, tmp_path, name):
    head = heads(name)
    [prompt] = random_prompts([65])
    arguments = pool(f"file://{tmp_path}?layerwise={name == 'EAGLE-3'}") | {"block_size": 32}
    with engine(head.model, **arguments, **head.arguments) as first:
        assert tokens_computed(first, prompt) == 65
    with engine(head.model, **arguments, **head.arguments) as second:
        assert tokens_computed(second, prompt) == 1
        check_acceptance(second, head, prompt, count=20)
    with engine(head.model, **arguments) as without_head:
        assert tokens_computed(without_head, prompt) == 65


def test_a_draft_model_computes_what_the_pool_has_given_the_model(engine, tiny_model, tmp_path):
    model = tiny_model()
    arguments = pool(f"file://{tmp_path}")
    with engine(model, **arguments) as without_drafts:
        assert tokens_computed(without_drafts, PROMPT[:25]) == 25
    with engine(model, **arguments, **speculation("draft_model", model)) as drafting:
        assert tokens_computed(drafting, PROMPT[:25]) == 1
        check_greedy(drafting, model, [PROMPT[:25]], 21)
        metrics = draft_metrics(drafting)
    assert metrics["accepted_tokens"] == metrics["draft_tokens"] == 15
