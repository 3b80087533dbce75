"""Our sampler against vLLM's own sampler and logits processors, with no engine."""

import numpy as np
import pytest
import torch

from hpu_attn.engine.sampling import requested_logprobs
from tests.engine.sampling.steps import new_sampler, on_host, prepare, random_rows
from tests.vllm_plugin.vllm_sampler import top_scores, vllm_sample

MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
VOCAB_SIZE = 300


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(3))
def test_tokens_and_logprobs_are_vllms(seed, mode):
    rows = random_rows(seed, 64, VOCAB_SIZE)
    sampler = new_sampler(rows, logprobs_mode=mode)
    logits, *step = prepare(sampler, rows)
    result = sampler.sample(logits, *step)
    ours, tokens = on_host(result.logprobs), result.tokens.long()

    theirs, scores = vllm_sample(mode, logits, rows)
    top = top_scores(scores, 5, tokens)

    assert ours.ranks.tolist() == top.selected_token_ranks.tolist()
    for i, row in enumerate(rows):
        assert scores[i, tokens[i]] > -torch.inf
        if row.params.is_greedy:
            assert tokens[i] == theirs[i]
        token_ids, values = requested_logprobs(ours, i, row.params)
        if chosen := row.params.logprob_token_ids:
            assert token_ids.tolist() == [tokens[i], *chosen]
        else:
            expected = top.logprobs[i, : 1 + (row.params.logprobs or 0)]
            np.testing.assert_allclose(values, expected, atol=1e-5)
        np.testing.assert_allclose(values, scores[i, token_ids], atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(3))
def test_every_processed_logit_is_vllms(seed, dtype):
    rows = random_rows(seed, 128, VOCAB_SIZE)
    # Rounding makes ties, which vLLM's top-p splits by their order in its sort.
    rows = [row for row in rows if dtype == torch.float32 or row.params.top_p == 1]
    sampler = new_sampler(rows, logprobs_mode="processed_logits", max_logprobs=-1)
    logits, inputs, table, _ = prepare(sampler, rows)
    logits = logits.to(dtype)
    ours = sampler.sample(logits, inputs, table, sampler.graph_variants[-1]).logprobs.all_values
    torch.testing.assert_close(ours, vllm_sample("processed_logits", logits, rows)[1])


def test_prompt_logprobs_are_vllms():
    rows = random_rows(0, 16, VOCAB_SIZE)
    sampler = new_sampler(rows)
    logits, targets = prepare(sampler, rows)[0], torch.arange(16) * 19
    ours = sampler.score(logits, targets.int())
    theirs = top_scores(logits.log_softmax(-1), 20, targets)
    torch.testing.assert_close(ours[:3], theirs[:3], check_dtype=False)
