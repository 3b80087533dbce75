"""Drafters propose and the device accepts, while the host plans a step ahead."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from hpu_attn.engine.sampling import SamplingParams
from tests.engine.hybrid import TABLES, HybridModel
from tests.engine.speculation import (
    FEW_BUCKETS,
    HEAD_LAYER,
    LIMITS,
    SpeculativeSteps,
    TinyHead,
    best_allowed,
    drafting_runner,
    expected_drafts,
    random_sequences,
)
from tests.engine.test_one_pass import PORTABLE, WARMED
from tests.engine.tiny import FULL_LAYERS, LAYERS, TinyModel, runner_of

WAYS = {
    "exact": {},
    "gather": FEW_BUCKETS | PORTABLE | {"VLLM_CONTIGUOUS_PA": "false"},
    "contiguous": FEW_BUCKETS | PORTABLE | {"VLLM_CONTIGUOUS_PA": "true"},
}
DRAFTERS = {"head": TinyHead, "model": lambda: TinyModel(layers={"one": (4, 2, None)})}
WINDOWED = {"full": (4, 2, None), "windowed": (4, 2, 5), "chunked": (4, 2, 8)}
SAMPLED = {
    "temperature": SamplingParams(temperature=1.5),
    "filters": SamplingParams(temperature=2.0, top_k=12, top_p=0.9, min_p=0.01),
    "penalties": SamplingParams(temperature=0.8, frequency_penalty=1.5, repetition_penalty=1.3),
}


def assert_right(steps, sequences, model, drafter):
    for sequence in sequences:
        logprobs = model.expected_logprobs(sequence.tokens)[len(sequence.prompt) - 1 : -1]
        assert sequence.output == [best_allowed(row) for row in logprobs]
        assert len(sequence.output) == sequence.count
    for tokens, drafts in steps.proposals:
        assert drafts == expected_drafts(drafter, model, tokens, len(drafts))
    assert set(+steps.cases) >= steps.expected_cases


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", DRAFTERS)
def test_every_token_and_every_draft_is_the_oracles(kind, way):
    model = TinyModel(layers=LAYERS if way == "exact" else FULL_LAYERS)
    drafter = DRAFTERS[kind]()
    steps = SpeculativeSteps(drafting_runner(model, drafter, WAYS[way]), seed=len(kind + way))
    assert_right(steps, steps.run(random_sequences(1, count=14)), model, drafter)


@pytest.mark.parametrize("way", ["exact", "gather"])
def test_windows_and_chunks_begin_where_the_device_finds_a_request(way):
    model = TinyModel(layers=WINDOWED)
    head = TinyHead()
    tables = [["windowed"], ["full"], ["chunked"], [HEAD_LAYER]]
    runner = drafting_runner(model, head, WAYS[way], tables=tables)
    steps = SpeculativeSteps(runner, seed=3, windows=[5, None, 8, None])
    assert_right(steps, steps.run(random_sequences(2, count=14)), model, head)


@pytest.mark.parametrize("way", ["exact", "gather"])
@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_recurrent_states_keep_no_rejected_draft(has_checkpoints, way):
    model = HybridModel()
    head = TinyHead()
    if not has_checkpoints:
        steps = SpeculativeSteps(drafting_runner(model, head, WAYS[way]), has_hits=False)
    else:
        tables = [TABLES[0], [*TABLES[1], HEAD_LAYER], TABLES[2]]
        runner = drafting_runner(model, head, WAYS[way], tables=tables)
        steps = SpeculativeSteps(runner, windows=[2, None, 2], has_checkpoints=True)
    assert_right(steps, steps.run(random_sequences(3, count=14)), model, head)


@pytest.mark.parametrize("name", SAMPLED)
def test_a_model_that_drafts_for_itself_is_never_rejected_and_changes_no_seeded_token(name):
    params = replace(SAMPLED[name], logprobs=2)
    alone = runner_of(TinyModel(), limits=replace(LIMITS, tokens_per_decode=1, even_drafts=False))
    expected = SpeculativeSteps(alone, counts=[0]).run(random_sequences(4, params))

    steps = SpeculativeSteps(drafting_runner(TinyModel(), TinyModel()), seed=1)
    found = steps.run(random_sequences(4, params))
    for sequence, without_drafts in zip(found, expected, strict=True):
        assert sequence.output == without_drafts.output
        values = [torch.tensor(entry.values) for entry in sequence.logprobs]
        others = [torch.tensor(entry.values) for entry in without_drafts.logprobs]
        torch.testing.assert_close(values, others, atol=1e-3, rtol=0)
    whole = [sequence.tokens for sequence in found]
    assert len(steps.proposals) > 30
    for tokens, drafts in steps.proposals:
        proposed = tokens + drafts
        assert any(proposed[: len(known)] == known[: len(proposed)] for known in whole)


@pytest.mark.parametrize("kind", DRAFTERS)
def test_warmed_graphs_serve_every_step_without_any_models_code(kind):
    model = HybridModel() if kind == "head" else TinyModel(layers=FULL_LAYERS)
    drafter = DRAFTERS[kind]()
    runner = drafting_runner(model, drafter, FEW_BUCKETS | WARMED)
    steps = SpeculativeSteps(runner, has_hits=kind == "model")
    with (
        patch.object(model, "forward", side_effect=AssertionError),
        patch.object(drafter, "forward", side_effect=AssertionError),
    ):
        sequences = steps.run(random_sequences(5, count=14))
    assert_right(steps, sequences, model, drafter)
