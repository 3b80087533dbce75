"""Each sampling parameter against transformers' logits, with all kinds of request in one batch."""

import pytest
import torch

from tests.models import random_prompts, reference_logprobs

[PROMPT] = random_prompts([45])
COUNT = 10


@pytest.fixture(scope="module", params=["false", "true"], ids=["exact", "padded"])
def generate(request, engine, tiny_model):
    from vllm import SamplingParams

    with engine(tiny_model(), {"VLLM_ENABLE_BUCKETING": request.param}) as running:

        def run(**options):
            common = {"temperature": 0, "max_tokens": COUNT, "ignore_eos": True}
            others = [
                {},
                {"temperature": 1, "top_k": 5},
                {"logprobs": 7, "min_p": 0.1, "temperature": 1},
            ]
            params = [SamplingParams(**common | x) for x in (*others[:2], options, others[2])]
            return running.llm.generate([{"prompt_token_ids": PROMPT}] * 4, params, use_tqdm=False)[
                2
            ]

        yield run


@pytest.fixture
def expected(tiny_model):
    """The logprobs from which each token of an output was drawn."""
    return lambda output: reference_logprobs(tiny_model(), PROMPT + output.token_ids[:-1])[
        len(PROMPT) - 1 :
    ]


def test_logprobs_and_ranks_match_transformers(generate, expected):
    [output] = generate(logprobs=3, temperature=1, seed=1).outputs
    for token, ours, row in zip(output.token_ids, output.logprobs, expected(output), strict=True):
        assert set(ours) == {token, *row.topk(3).indices.tolist()}
        assert [x.logprob for x in ours.values()] == pytest.approx(
            row[list(ours)].tolist(), abs=1e-3
        )
        assert ours[token].rank == (row >= row[token]).sum()


def test_logprobs_of_chosen_tokens_match_transformers(generate, expected):
    [output] = generate(logprob_token_ids=[7, 9]).outputs
    for ours, row in zip(output.logprobs, expected(output), strict=True):
        assert [ours[7].logprob, ours[9].logprob] == pytest.approx(row[[7, 9]].tolist(), abs=1e-3)


def test_prompt_logprobs_span_chunks(generate, tiny_model):
    first, *rest = generate(prompt_logprobs=2).prompt_logprobs
    assert first is None
    for token, ours, row in zip(
        PROMPT[1:], rest, reference_logprobs(tiny_model(), PROMPT[:-1]), strict=True
    ):
        assert set(ours) == {token, *row.topk(2).indices.tolist()}
        assert ours[token].logprob == pytest.approx(float(row[token]), abs=1e-3)


def test_a_seed_repeats_and_another_differs(generate):
    one, again, other = (generate(temperature=1.5, seed=s).outputs[0].token_ids for s in (1, 1, -2))
    assert one == again != other


def test_tokens_follow_the_distribution(generate, expected):
    for seed in (None, 3):
        outputs = generate(temperature=1, n=200, max_tokens=1, seed=seed).outputs
        chance, best = expected(outputs[0])[0].exp().max(0)
        seen = sum(output.token_ids == [best] for output in outputs) / 200
        assert seen == pytest.approx(
            float(chance), abs=4 * float(chance * (1 - chance) / 200) ** 0.5
        )


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-4}, {"min_p": 1}])
def test_the_narrowest_filter_is_greedy(generate, expected, option):
    [output] = generate(temperature=2, **option).outputs
    assert output.token_ids == expected(output).argmax(-1).tolist()


def test_penalties_and_bias_shift_the_greedy_token(generate, expected):
    [output] = generate(
        presence_penalty=-2, frequency_penalty=-1, logit_bias={9: 4}, max_tokens=20
    ).outputs
    counts = torch.zeros(256)
    for token, row in zip(output.token_ids, expected(output), strict=True):
        assert token == (row + 2 * (counts > 0) + counts + 4 * (torch.arange(256) == 9)).argmax()
        counts[token] += 1
    assert counts.max() > 1


def test_the_best_of_the_allowed_tokens_is_taken(generate, expected):
    [output] = generate(allowed_token_ids=[20, 21, 22]).outputs
    assert output.token_ids == (expected(output)[:, 20:23].argmax(-1) + 20).tolist()


def test_min_tokens_holds_back_a_stop_token(generate):
    [output] = generate(logit_bias={9: 100}, stop_token_ids=[9], min_tokens=4).outputs
    assert output.token_ids.index(9) == len(output.token_ids) - 1 == 4
