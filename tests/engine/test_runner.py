"""Whole steps of the engine, against dense attention."""

import subprocess
import sys
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import PassShape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.meter import measure
from hpu_attn.cost.model_size import LLAMA_3_8B
from hpu_attn.engine.heads.ngram import NgramConfig, NgramDrafts
from hpu_attn.engine.memory import largest_steps
from hpu_attn.engine.sampling import SamplingParams
from hpu_attn.engine.step import Grammar, NewRequest, Step
from hpu_attn.engine.token_table import TokenRun
from hpu_attn.tools.bench.counts import layer_cost
from tests.engine.tiny import (
    FULL_LAYERS,
    GREEDY,
    LIMITS,
    Request,
    Scheduler,
    assert_greedy,
    new_runner,
    random_requests,
)

PADDED = {"VLLM_ENABLE_BUCKETING": "true", "HPU_ATTN_KERNEL": "portable", "VLLM_DEFRAG": "true"}
WAYS = {
    "exact": {},
    "padded": PADDED | {"HPU_ATTN_PROFILE": "gaudi3"},
    "graphs": PADDED | {"HPU_ATTN_GRAPHS": "true", "VLLM_FULL_WARMUP": "true"},
}


@cache
def shared(way):
    return new_runner(WAYS[way])


def test_the_engine_imports_no_vllm():
    check = "import sys, hpu_attn.engine.memory; assert 'vllm' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=12)
@given(seed=st.integers(0, 999), lag=st.integers(0, 1))
def test_tokens_are_right_under_chunking_preemption_and_aborts(way, seed, lag):
    (runner, model), requests = shared(way), random_requests(seed)
    Scheduler(runner, lag, seed).run(requests, aborted=[requests[0].id])
    for request in requests:
        assert_greedy(model, request)
    assert all(len(request.output) == request.count for request in requests[1:])
    assert not runner._requests._by_id


@pytest.mark.parametrize("contiguous", ["true", "false"])
def test_steady_steps_are_not_planned_anew_and_stay_right(contiguous):
    # With a bucket for each number of blocks, none would have room for a new block.
    flags = {"VLLM_CONTIGUOUS_PA": contiguous, "HPU_ATTN_DECODE_GRAPHS": "3"}
    runner, model = new_runner(WAYS["padded"] | flags, layers=FULL_LAYERS)
    with patch.object(runner._planner, "plan", wraps=runner._planner.plan) as plan:
        for seed in range(3):
            requests = [Request(f"{seed}-{i}", [seed] * (i + 1), 20) for i in range(3)]
            Scheduler(runner, lag=1, seed=seed, upsets=0).run(requests)
            for request in requests:
                assert_greedy(model, request)
    counters = runner.report()["counters"]
    assert counters["gather"] + counters["contiguous"] >= 3 * 19 > 3 * plan.call_count


def test_each_window_has_a_group_and_each_layer_a_cache_of_its_own_shape():
    caches = shared("exact")[0].caches
    layouts = [group.layout for group in caches.groups]
    assert [(x.window, x.layers) for x in layouts] == [(None, ("wide",)), (5, ("windowed",))]
    assert [cache.key.shape[1:] for cache in caches.by_layer.values()] == [(2, 4), (1, 8)]


def test_a_seeded_text_depends_on_no_batch_preemption_lag_or_draft():
    params = SamplingParams(seed=3, top_k=20, frequency_penalty=0.5, bad_words=[[1, 2]])
    limits = replace(LIMITS, tokens_per_decode=3)
    drafting, _ = new_runner(limits=limits, ngram=NgramConfig(1, 2))
    schedulers = [
        Scheduler(shared("exact")[0], upsets=0),
        Scheduler(shared("padded")[0], lag=1, seed=1, upsets=0.3),
        Scheduler(shared("graphs")[0], lag=1, seed=2),
        Scheduler(drafting, drafts=2),
    ]
    outputs = []
    for scheduler in schedulers:
        requests = random_requests(0, params, count=12)
        scheduler.run(requests)
        outputs.append([request.output for request in requests])
    assert all(output == outputs[0] for output in outputs)
    assert schedulers[1].preemptions > 0
    assert schedulers[3].accepted_drafts > 0


@pytest.mark.parametrize("way", WAYS)
def test_logprobs_of_prompts_and_outputs_are_right(way):
    (runner, model), params = shared(way), replace(GREEDY, logprobs=2, prompt_logprobs=1)
    requests = [*random_requests(1, params), Request("short", [7], 2, params), *random_requests(2)]
    Scheduler(runner, lag=1, upsets=0.2).run(requests)
    for request in requests[:7]:
        tokens = request.prompt + request.output
        expected = model.expected_logprobs(tokens[:-1])
        rows = [*zip(*request.prompt_logprobs, strict=True), *request.logprobs]
        for token, row, (ids, values, rank) in zip(tokens[1:], expected, rows, strict=True):
            assert ids.tolist() == [token, *row.topk(len(ids) - 1).indices.tolist()]
            assert values == pytest.approx(row[ids].tolist(), abs=1e-4)
            assert rank == (row >= row[token]).sum()
    assert not any(request.logprobs or request.prompt_logprobs for request in requests[7:])


def first_step(requests):
    return Step(
        [request.id for request in requests],
        np.zeros(len(requests), np.int64),
        np.array([len(request.prompt) for request in requests]),
        new={x.id: NewRequest(x.params, len(x.prompt)) for x in requests},
        block_tables={x.id: [[int(x.id)]] for x in requests},
        histories={x.id: x.prompt for x in requests},
    )


def test_a_grammar_masks_its_own_request_and_one_that_leaves_nothing_fails():
    (runner, model), requests = new_runner(), [Request(str(i), [3, 4], 1) for i in range(3)]
    runner.prepare(first_step(requests))
    runner.forward()
    output = runner.sample(Grammar(["2", "0"], np.array([[0, 0], [0, 1 << 3]], np.int32)))()
    assert output.tokens == [[35], [model.expected_logprobs([3, 4])[-1].argmax()], []]
    assert list(output.failures) == ["2"]
    assert output.failures["2"].startswith("No token is left")


def test_a_session_that_waits_gives_up_its_row():
    runner, model = new_runner()
    for i in [*range(LIMITS.max_num_seqs + 1), 0]:  # None of them ever finishes.
        runner.prepare(first_step([Request(str(i), [i, 5], 1)]))
        runner.forward()
        assert runner.sample()().tokens == [[model.expected_logprobs([i, 5])[-1].argmax()]]


def test_a_greedy_step_sorts_nothing_and_its_logits_stay_on_the_device(monkeypatch):
    runner, _ = new_runner(WAYS["padded"] | {"VLLM_SKIP_WARMUP": "true"}, device="meta")
    downloaded = []
    monkeypatch.setattr(runner.head.lm_head, "_download", downloaded.append)
    runner.prepare(first_step([Request("0", [3, 4], 1)]))
    runner.forward()
    operators = measure(runner.sample).by_operator
    assert operators["matmul"] > 0 == operators["sort"] == operators["topk"]
    [[tokens]] = downloaded
    assert tokens.dim() == 1


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 3), st.integers(0, 3))
def test_drafts_follow_the_earliest_of_the_longest_matches(tokens, shortest, more):
    drafts = NgramDrafts(NgramConfig(shortest, shortest + more), 1, 40, max_model_len=31)
    drafts.write([TokenRun(0, 0, tokens)])
    matches = [
        tokens[start + n :][: min(3, 31 - len(tokens))]
        for n in range(shortest + more, shortest - 1, -1)
        for start in range(len(tokens) - n)
        if tokens[start : start + n] == tokens[-n:]
    ]
    assert drafts.propose(0, len(tokens), 3) == (matches[0] if matches else [])


def test_profiling_runs_served_shapes_whose_tensors_stay_small():
    limits = Limits(256, 131072, 8192, 5600, 128)
    time = StepTime(CardTime(load_profile("gaudi3"), LLAMA_3_8B), limits.block_size)
    buckets = design_buckets(limits, Settings(), time)
    cut, *whole = largest_steps(limits, buckets)
    assert cut.shape == PassShape(8192)
    prefills = [shape for shape in cut.cut_parts if isinstance(shape, PrefillShape)]
    assert set(prefills) <= set(buckets.prompt_parts)
    assert max(shape.context for shape in prefills) == 131071
    assert any(step.shape.decode and step.shape.prompt for step in whole)
    for shape in [*cut.cut_parts, *(part for step in whole for part in step.shape.parts)]:
        assert layer_cost(shape)[0].largest_tensor < 2**30
