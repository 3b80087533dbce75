"""Our sampler against vLLM's own sampler and logits processors, with no engine."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.engine.sampling_steps import new_sampler, on_host, prepare, random_rows

MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
VOCAB_SIZE = 300


def with_grammars(logits, rows):
    """vLLM's runner masks the logits before its sampler sees them."""
    logits = logits.clone()
    for i, row in enumerate(rows):
        if row.grammar is not None:
            logits[i, np.setdiff1d(np.arange(VOCAB_SIZE), row.grammar)] = -torch.inf
    return logits


def vllm_metadata(rows, vocab_size):
    from vllm import SamplingParams
    from vllm.utils.torch_utils import make_tensor_with_pad
    from vllm.v1.sample.logits_processor import (
        BUILTIN_LOGITS_PROCESSORS,
        BatchUpdate,
        LogitsProcessors,
    )
    from vllm.v1.sample.metadata import SamplingMetadata

    names = "temperature top_k top_p min_p presence_penalty frequency_penalty repetition_penalty"
    params = [
        SamplingParams(
            **{name: getattr(row.params, name) for name in names.split()},
            logit_bias=dict(row.params.logit_bias),
            min_tokens=row.params.min_tokens,
            stop_token_ids=list(row.params.stop_token_ids),
        )
        for row in rows
    ]
    config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=len(rows)))
    processors = [kind(config, torch.device("cpu"), False) for kind in BUILTIN_LOGITS_PROCESSORS]
    added = [(i, params[i], row.prompt, row.output) for i, row in enumerate(rows)]
    for processor in processors:
        processor.update_state(BatchUpdate(len(rows), [], added, []))
    banned = torch.zeros(len(rows), vocab_size, dtype=torch.bool)
    for i, row in enumerate(rows):
        if row.params.allowed_token_ids:
            banned[i] = True
            banned[i, row.params.allowed_token_ids] = False

    def column(name):
        return torch.tensor([getattr(own, name) for own in params], dtype=torch.float32)

    fields = {
        "temperature": column("temperature"),
        "all_greedy": False,
        "all_random": False,
        "top_p": column("top_p"),
        "top_k": torch.tensor([min(own.top_k or vocab_size, vocab_size) for own in params]),
        "generators": {},
        "max_num_logprobs": -1,
        "no_penalties": False,
        "prompt_token_ids": make_tensor_with_pad([r.prompt for r in rows], vocab_size, torch.int64),
        "frequency_penalties": column("frequency_penalty"),
        "presence_penalties": column("presence_penalty"),
        "repetition_penalties": column("repetition_penalty"),
        "output_token_ids": [row.output for row in rows],
        "allowed_token_ids_mask": banned,
        "bad_words_token_ids": {i: row.params.bad_words for i, row in enumerate(rows)},
        "logitsprocs": LogitsProcessors(processors),
    }
    return SamplingMetadata(**fields)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(3))
def test_tokens_and_logprobs_are_vllms(seed, mode):
    from vllm.v1.sample.sampler import Sampler

    rows = random_rows(seed, 64, VOCAB_SIZE)
    sampler = new_sampler(rows, logprobs_mode=mode)
    logits, *step = prepare(sampler, rows)
    result = sampler.sample(logits, *step)
    ours, tokens = on_host(result.logprobs), result.tokens.long()

    oracle = Sampler(mode)
    theirs = oracle(with_grammars(logits, rows), vllm_metadata(rows, VOCAB_SIZE))
    scores = theirs.logprobs_tensors.logprobs
    top = oracle.gather_logprobs(scores, 5, tokens)
    chosen = {i: list(row.params.logprob_token_ids) for i, row in enumerate(rows)}
    specific = oracle.gather_specific_token_logprobs(scores, chosen, tokens)

    assert ours.ranks.tolist() == top.selected_token_ranks.tolist()
    for i, row in enumerate(rows):
        assert scores[i, tokens[i]] > -torch.inf
        if row.params.is_greedy:
            assert tokens[i] == theirs.sampled_token_ids[i]
        token_ids, values = ours.requested(i, row.params)
        count = 1 + (len(chosen[i]) or row.params.logprobs or 0)
        expected = (specific if chosen[i] else top).logprobs[i, :count]
        np.testing.assert_allclose(values, expected, atol=1e-5)
        np.testing.assert_allclose(values, scores[i, token_ids], atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(3))
def test_every_processed_logit_is_vllms(seed, dtype):
    from vllm.v1.sample.sampler import Sampler

    rows = random_rows(seed, 128, VOCAB_SIZE)
    # Rounding makes ties, which vLLM's top-p splits by their order in its sort.
    rows = [row for row in rows if dtype == torch.float32 or row.params.top_p == 1]
    sampler = new_sampler(rows, logprobs_mode="processed_logits", max_logprobs=-1)
    logits, inputs, table, _ = prepare(sampler, rows)
    logits = logits.to(dtype)
    ours = sampler.sample(logits, inputs, table, sampler.graph_variants[-1]).logprobs.all_values
    theirs = Sampler("processed_logits")(
        with_grammars(logits, rows), vllm_metadata(rows, VOCAB_SIZE)
    )
    torch.testing.assert_close(ours, theirs.logprobs_tensors.logprobs)


def test_prompt_logprobs_are_vllms():
    from vllm.v1.sample.sampler import Sampler

    rows = random_rows(0, 16, VOCAB_SIZE)
    sampler = new_sampler(rows)
    logits, targets = prepare(sampler, rows)[0], torch.arange(16) * 19
    ours = sampler.score(logits, targets.int())
    theirs = Sampler.gather_logprobs(Sampler.compute_logprobs(logits), 20, targets)
    torch.testing.assert_close(ours[:3], theirs[:3], check_dtype=False)
