"""The sampler on cases worked by hand, and what one row may not do to another."""

from math import inf, log, nan

import numpy as np
import pytest
import torch

from hpu_attn.config.errors import InputError
from hpu_attn.engine.sampling import (
    LOGITS_NOT_FINITE,
    NO_TOKEN_LEFT,
    Sampler,
    SamplerConfig,
    SamplingParams,
    Variant,
    requested_logprobs,
    top_logprobs,
)
from tests.engine.sampling.steps import (
    Row,
    new_sampler,
    on_device,
    on_host,
    prepare,
    random_rows,
    run,
)

LOGITS = [4.0, 2.0, -2.0, 1.0]
HALVING = [log(p) for p in (0.125, 0.5, 0.075, 0.25, 0.05)]


def processed(logits, prompt=(0,), output=(), grammar=None, **options):
    row = Row(logits, SamplingParams(logprobs=-1, **options), list(prompt), list(output), grammar)
    result = run([row], logprobs_mode="processed_logits", max_logprobs=-1)
    token_ids, values = top_logprobs(on_host(result.logprobs), 0, -1)
    return values[1:][token_ids[1:].argsort()].tolist()


def kept(logits, **options):
    return [token for token, value in enumerate(processed(logits, **options)) if value > -inf]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0.5}, [8, 4, -4, 2]),
        ({"temperature": 0, "top_k": 1, "top_p": 0.1, "min_p": 1}, LOGITS),
        ({"repetition_penalty": 2}, [2, 1, -4, 1]),
        ({"frequency_penalty": 0.5}, [4, 1, -2.5, 1]),
        ({"presence_penalty": 0.5}, [4, 1.5, -2.5, 1]),
        ({"logit_bias": {2: 6, 3: -1e300}, "repetition_penalty": 2}, [2, 1, 2, -inf]),
        ({"logit_bias": {0: 9, 1: 1}, "allowed_token_ids": (1, 3)}, [-inf, 3, -inf, 1]),
        ({"min_tokens": 4, "stop_token_ids": (0, 3)}, [-inf, 2, -2, -inf]),
        ({"min_tokens": 3, "stop_token_ids": (0, 3)}, LOGITS),
        ({"stop_token_ids": (99,)}, LOGITS),
        ({"grammar": [0, 1], "min_tokens": 4, "stop_token_ids": (0,)}, [-inf, 2, -inf, -inf]),
    ],
)
def test_logits_are_processed_as_worked_by_hand(options, expected):
    assert processed(LOGITS, prompt=[0], output=[1, 2, 1], **options) == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([[3]], [0, 1, 2]),
        ([[2, 0]], [1, 2, 3]),
        ([[1, 0]], [0, 1, 2, 3]),
        ([[1, 2, 3], [0, 2, 1], [2, 2]], [0, 1]),
        ([[0, 1, 2, 3]], [0, 1, 2, 3]),  # It would have to begin in the prompt.
        ([[1] * 40], [0, 1, 2, 3]),
        ([[3, 3]] * 31 + [[2, 1]], [0, 2, 3]),  # These fill the request's row.
    ],
)
def test_a_bad_word_bans_its_last_token_after_its_others(words, expected):
    assert kept(LOGITS, prompt=[0], output=[1, 2], bad_words=words) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_k": 2}, [1, 3]),
        ({"top_k": 10**30}, [0, 1, 2, 3, 4]),
        ({"top_p": 0.74}, [1, 3]),
        ({"top_p": 0.76}, [0, 1, 3]),
        ({"top_p": 1e-60}, [1]),
        ({"top_k": 2, "top_p": 0.6}, [1]),  # Top-k leaves 2/3 and 1/3.
        ({"min_p": 0.2}, [0, 1, 3]),
        ({"min_p": 1}, [1]),
        ({"min_p": 0.2, "temperature": 0.5}, [1, 3]),
    ],
)
def test_filters_keep_the_tokens_worked_out_by_hand(options, expected):
    assert kept(HALVING, **options) == expected


def test_filters_keep_ties_and_tokens_whose_probability_underflows():
    assert kept([1, 3, 1, 0], top_k=2) == kept([1, 3, 1, 0], top_p=0.8) == [0, 1, 2]
    assert kept([0, -500, -600], top_k=2) == [0, 1]


def test_a_grammar_reaches_every_bit_of_its_words():
    assert kept([0] * 70, grammar=[0, 31, 32, 63, 69]) == [0, 31, 32, 63, 69]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("vocab_size", [1, 127, 128, 129, 1000])
def test_greedy_takes_the_first_maximum(vocab_size, dtype):
    logits = np.random.default_rng(0).integers(-200, 0, (40, vocab_size))
    logits[0, -1] = 1
    logits[1] = 200  # The row's sum would overflow float16.
    rows = [Row(row, SamplingParams(temperature=0)) for row in logits]
    sampler = new_sampler(rows)
    wide, *step = prepare(sampler, rows)
    tokens = sampler.sample(wide.to(dtype), *step).tokens
    assert tokens.tolist() == logits.argmax(1).tolist()


def test_logits_that_overflow_at_their_temperature_give_the_argmax():
    rows = [[1, 1e37, 2e37], [-3e37, -1e37, -2e37]]
    result = run([Row(row, SamplingParams(temperature=0.01)) for row in rows])
    assert result.tokens.tolist() == [2, 1]


def test_each_draft_sees_the_drafts_before_it():
    sampler = Sampler(SamplerConfig(4, max_requests=2), "cpu")
    params = SamplingParams(0, bad_words=[[1, 0]], min_tokens=1, stop_token_ids=[0])
    sampler.admit(1, params, prompt_len=1)
    table = torch.tensor([[0, 0, 0, 0], [3, 2, 1, 2]], dtype=torch.int32)
    inputs, variant = sampler.prepare(np.full(4, 1), np.arange(1, 5), 4)
    result = sampler.sample(torch.tensor([LOGITS] * 4), on_device(inputs), table, variant)
    assert result.tokens.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("count", [0, 3, 128, 129, -1])
def test_logprobs_and_ranks_of_sampled_and_of_prompt_tokens_are_right(count):
    logits = np.random.default_rng(0).normal(size=300).astype(np.float32)
    expected = logits - np.log(np.exp(logits.astype(float)).sum())
    params = SamplingParams(allowed_token_ids=[7], logprobs=count)
    rows = [Row(logits, params)]
    sampler = new_sampler(rows, max_logprobs=-1)
    step = prepare(sampler, rows)
    assert step[-1].all_logprobs == (count in (129, -1))
    sampled = on_host(sampler.sample(*step).logprobs)
    scored = on_host(sampler.score(step[0], torch.tensor([7], dtype=torch.int32)))
    for token_ids, values in (
        requested_logprobs(sampled, 0, params),
        top_logprobs(scored, 0, count),
    ):
        assert token_ids.tolist() == [7, *np.argsort(-logits)[: 300 if count == -1 else count]]
        assert values == pytest.approx(expected[token_ids], abs=1e-5)
    assert sampled.ranks == scored.ranks == (logits >= logits[7]).sum()


def test_logprobs_of_chosen_tokens_need_no_top_logprobs():
    params = SamplingParams(temperature=0, logprob_token_ids=[4, 0])
    result = run([Row(HALVING, params)], max_logprobs=0)
    token_ids, values = requested_logprobs(on_host(result.logprobs), 0, params)
    assert token_ids.tolist() == [1, 4, 0]
    assert np.exp(values) == pytest.approx([0.5, 0.05, 0.125])


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logits"])
@pytest.mark.parametrize("seed", range(3))
def test_a_row_does_not_depend_on_its_batch_or_variant(seed, mode):
    rows = random_rows(seed, 24)
    sampler = new_sampler(rows, logprobs_mode=mode)
    together = sampler.sample(*prepare(sampler, rows, padding=3))
    for i, row in enumerate(rows):
        # Each row takes the table row of the one before, which must leave nothing behind.
        *step, least = prepare(sampler, [row])
        for variant in (least, *(v for v in sampler.graph_variants if v.covers(least))):
            alone = sampler.sample(*step, variant)
            assert alone.tokens[0] == together.tokens[i] >= 0
            if variant.logprobs:
                assert torch.equal(alone.logprobs.values[0], together.logprobs.values[i])


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_p": 0.5, "logprobs": 1}])
@pytest.mark.parametrize(
    ("logits", "grammar", "flag"),
    [
        ([0.0] * 299 + [nan], None, LOGITS_NOT_FINITE),
        ([nan] * 300, None, LOGITS_NOT_FINITE),
        ([inf] + [0.0] * 299, None, LOGITS_NOT_FINITE),
        ([-inf] * 300, None, NO_TOKEN_LEFT),
        ([0.0] * 300, [], NO_TOKEN_LEFT),
        ([0.0] * 299 + [-inf], [299], NO_TOKEN_LEFT),
    ],
)
def test_a_row_without_a_token_is_flagged_and_changes_no_other(logits, grammar, flag, options):
    others, failing = random_rows(0, 6), Row(logits, SamplingParams(**options), grammar=grammar)
    assert run([failing]).tokens.tolist() == [flag]
    assert run([failing, *others]).tokens.tolist() == [flag, *run(others).tokens.tolist()]


@pytest.mark.parametrize(
    ("options", "index"),
    [
        ([{"temperature": 0, "top_k": 2}], 0),
        ([{"temperature": 0}, {"seed": 1, "stop_token_ids": [1], "prompt_logprobs": 1}], 1),
        ([{"top_k": 2}, {}], 2),
        ([{"min_p": 0.1}], 2),
        ([{"top_k": 128, "top_p": 0.5}], 2),
        ([{"top_k": 2}, {"top_p": 0.5}], 3),
        ([{"top_k": 200, "top_p": 0.5}], 3),  # No token is past the 200th.
        ([{"temperature": 0, "logprobs": 0}, {"temperature": 0, "presence_penalty": 1}], 4),
        ([{"temperature": 0, "logit_bias": {1: 1}}, {"top_k": 2, "top_p": 0.5}], 5),
        ([{"top_k": 129}], 6),
        ([{"top_p": 0.5, "logprobs": 1}], 6),
    ],
)
def test_a_step_takes_the_cheapest_graph(options, index):
    rows = [Row([0.0] * 200, SamplingParams(**of_row)) for of_row in options]
    sampler = new_sampler(rows)
    variant = prepare(sampler, rows, padding=2)[-1]
    assert sampler.graph_variant(variant) == sampler.graph_variants[index]


def test_only_the_requests_in_a_step_decide_its_variant():
    sampler = Sampler(SamplerConfig(4, max_requests=2), "cpu")
    sampler.admit(0, SamplingParams(top_k=2, logprobs=1), 1)
    sampler.admit(1, SamplingParams(temperature=0), 1)
    assert sampler.prepare(np.array([1]), np.array([1]), 4)[1] == Variant()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": nan}, "temperature=nan"),
        ({"top_p": 0}, "top_p=0"),
        ({"top_k": 1.5}, "top_k=1.5"),
        ({"min_p": 2}, "min_p=2"),
        ({"frequency_penalty": inf}, "frequency_penalty=inf"),
        ({"repetition_penalty": 1e300}, "repetition_penalty=1e"),
        ({"min_tokens": 2**40}, "min_tokens="),
        ({"logit_bias": {1: nan}}, r"logit_bias\[1\]=nan"),
        ({"logit_bias": {4: 1}}, "logit_bias has the token id 4"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids has the token id -1"),
        ({"bad_words": [[1, 4]]}, "bad_words has the token id 4"),
        ({"bad_words": [[1] * 65]}, "65 tokens .* limit is 64"),
        ({"min_tokens": 1, "stop_token_ids": [4]}, "stop_token_ids has the token id 4"),
        ({"logprob_token_ids": [4]}, "logprob_token_ids has the token id 4"),
        ({"logprob_token_ids": [1] * 129}, "limit is 128"),
        ({"logprobs": -1}, "logprobs=-1"),
        ({"prompt_logprobs": 3}, "prompt_logprobs=3"),
        ({"allowed_token_ids": [2], "bad_words": [[2]]}, "No token is left"),
        ({"allowed_token_ids": [2], "min_tokens": 1, "stop_token_ids": [2]}, "No token is left"),
    ],
)
def test_a_bad_request_is_refused_and_changes_nothing(options, message):
    row = Row(LOGITS, SamplingParams(temperature=0, logit_bias={2: 9}))
    sampler = new_sampler([row], max_logprobs=2)
    logits, _, table, _ = prepare(sampler, [row])
    with pytest.raises(InputError, match=message):
        sampler.admit(0, SamplingParams(**options), 1)
    inputs, variant = sampler.prepare(np.array([0]), np.array([1]), 1)
    assert sampler.sample(logits, on_device(inputs), table, variant).tokens.tolist() == [2]
