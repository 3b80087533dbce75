"""Runs the greedy sampler, the one for top_p and the one with every stage, against the host.

The oracle applies each request's parameters one by one, in float64. The random numbers depend only
on the seed and the position, so the device must draw the very token that the host draws.
"""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from hpu_attn.engine.sampling import (
    LOGITS_NOT_FINITE,
    GrammarRows,
    Sampler,
    SamplerConfig,
    SamplingInputs,
    SamplingParams,
    Variant,
    rng,
    selection,
)
from hpu_attn.tools.doctor.trials import CheckFailure, Mode

_VOCABULARY = 32_003  # It ends within a group of the sampler, and within a word of the bitmask.
_FAVOURITES = [31_999, 7, 20_001, 257, 32_002, 4_099, 12_345, 130]  # from the likeliest down
_HISTORY = [_FAVOURITES[0], 5, _FAVOURITES[1], _FAVOURITES[1], 9]
_PROMPT_LEN = 2
_TOP_LOGPROBS = 5
_LOGPROB_TOLERANCE = 0.01
_LOGPROBS = "logprobs"
_GRAMMAR = "a grammar"
_TOP_P = "top_p"
_NOT_FINITE = "logits that are not finite"
_BANNED_BY_GRAMMAR = _FAVOURITES[:2]
# Each stage of the sampler changes its request's token. The first request has constraints, since
# a capture on zeros reads the first row of those, which is otherwise never written.
_REQUESTS = {
    "logit_bias": SamplingParams(temperature=0, logit_bias={_FAVOURITES[4]: 5.0}),
    _LOGPROBS: SamplingParams(temperature=0, logprobs=_TOP_LOGPROBS),
    _GRAMMAR: SamplingParams(temperature=0),
    _NOT_FINITE: SamplingParams(temperature=0),
    "bad_words": SamplingParams(temperature=0, bad_words=[[_HISTORY[-1], _FAVOURITES[0]]]),
    "repetition_penalty": SamplingParams(temperature=0, repetition_penalty=1.1),
    "frequency_penalty": SamplingParams(temperature=0, frequency_penalty=-0.2),
    "temperature": SamplingParams(temperature=2.0, seed=1),
    "top_k": SamplingParams(temperature=3.0, top_k=6, seed=2),
    "a wide top_k": SamplingParams(temperature=3.0, top_k=300, seed=5),
    "top_k and top_p": SamplingParams(temperature=3.0, top_k=50, top_p=0.4, seed=6),
    _TOP_P: SamplingParams(temperature=1.5, top_p=0.2, seed=3),
    "min_p": SamplingParams(temperature=3.0, min_p=0.5, seed=4),
}


def check_sampler(mode: Mode) -> str:
    names = list(_REQUESTS)
    rows = np.arange(len(names))
    config = SamplerConfig(_VOCABULARY, len(names), max_logprobs=_TOP_LOGPROBS)
    sampler = Sampler(config, mode.device.torch_device)
    for row, params in enumerate(_REQUESTS.values()):
        sampler.admit(row, params, _PROMPT_LEN)
    allowed = np.ones(32 * config.bitmask_words, bool)
    allowed[_BANNED_BY_GRAMMAR] = False
    bitmask = np.packbits(allowed, bitorder="little").view("<i4")
    grammar = GrammarRows(np.array([names.index(_GRAMMAR)]), bitmask[None])
    step, _ = sampler.prepare(rows, np.full(len(rows), len(_HISTORY)), len(rows), grammar)
    table = torch.tensor([_HISTORY] * len(rows), dtype=torch.int32)
    logits = _logits(len(rows))
    logits[names.index(_NOT_FINITE), 100] = torch.nan

    def sample(logits: Tensor, table: Tensor, *tensors: Tensor) -> list[Tensor]:
        inputs = SamplingInputs(*tensors)
        greedy = sampler.sample(logits, inputs, table, Variant())
        # With no stage that shifts them, bfloat16 logits take a shorter search for the cutoff.
        by_top_p = sampler.sample(logits, inputs, table, Variant(random=True, wide_top_p=True))
        full = sampler.sample(logits, inputs, table, sampler.graph_variants[-1])
        assert full.logprobs is not None
        logprobs = full.logprobs
        return [greedy.tokens, by_top_p.tokens, full.tokens, logprobs.token_ids, logprobs.values]

    tokens = torch.empty(len(rows))
    listed = torch.empty(len(rows), 1 + _TOP_LOGPROBS)
    inputs = [logits, table, *map(torch.from_numpy, step)]
    greedy, by_top_p, sampled, top_ids, top_values = mode.run(
        sample, inputs, like=[tokens, tokens, tokens, listed, listed]
    )
    for row, name in enumerate(names):
        likeliest = LOGITS_NOT_FINITE if name == _NOT_FINITE else _FAVOURITES[0]
        _check_token("the greedy sampler", int(greedy[row]), likeliest)
        _check_token(f"a request with {name}", int(sampled[row]), _token_on_host(name, logits[row]))
    row = names.index(_TOP_P)
    _check_token("the sampler for top_p", int(by_top_p[row]), _token_on_host(_TOP_P, logits[row]))
    row = names.index(_LOGPROBS)
    error = _check_logprobs(logits[row], top_ids[row], top_values[row])
    return f"the host's tokens for {len(rows)} requests; error {error:.1e} in logprobs"


def _logits(rows: int) -> Tensor:
    """A few favourites lie a quarter apart, far above the rest. bfloat16 holds them exactly."""
    logits = torch.randn(rows, _VOCABULARY, generator=torch.Generator().manual_seed(0))
    logits[:, _FAVOURITES] = 12 - torch.arange(len(_FAVOURITES)) / 4
    return logits.bfloat16()


def _token_on_host(name: str, logits: Tensor) -> int:
    if name == _NOT_FINITE:
        return LOGITS_NOT_FINITE
    params = _REQUESTS[name]
    scores = logits.double().numpy()
    if name == _GRAMMAR:
        scores[_BANNED_BY_GRAMMAR] = -np.inf
    for token, bias in params.logit_bias.items():
        scores[token] += bias
    for before, last in params.bad_words:
        if before == _HISTORY[-1]:
            scores[last] = -np.inf
    for token in set(_HISTORY):
        scores[token] *= params.repetition_penalty ** -np.sign(scores[token])
    for token, count in Counter(_HISTORY[_PROMPT_LEN:]).items():
        scores[token] -= count * params.frequency_penalty
    return int(scores.argmax()) if params.is_greedy else _drawn(scores, params)


def _drawn(scores: np.ndarray, params: SamplingParams) -> int:
    scores = scores / params.temperature
    descending = np.sort(scores)[::-1]
    weights = np.exp(descending - descending[0])
    weights[weights < params.min_p] = 0
    if params.top_k > 0:
        weights[descending < descending[params.top_k - 1]] = 0
    mass_before = (weights.cumsum() - weights) / weights.sum()
    kept = descending[(weights > 0) & (mass_before < params.top_p)]
    scores[scores < kept[-1]] = -np.inf
    assert params.seed is not None
    keys = torch.from_numpy(rng.round_keys(params.seed))[None]
    position = torch.tensor([[len(_HISTORY)]], dtype=torch.int32)
    return int(selection.random_tokens(torch.from_numpy(scores)[None], keys, position))


def _check_token(source: str, token: int, expected: int) -> None:
    if token != expected:
        raise CheckFailure(f"the token of {source} is {token}, where the host has {expected}")


def _check_logprobs(logits: Tensor, ids: Tensor, values: Tensor) -> float:
    """Of the greedy request: its token comes first, and then the likeliest ones."""
    expected_ids = [_FAVOURITES[0], *_FAVOURITES[:_TOP_LOGPROBS]]
    if (found := ids.long().tolist()) != expected_ids:
        raise CheckFailure(f"the logprobs are of tokens {found}, where the host has {expected_ids}")
    scores = logits.double().numpy()
    expected = scores[expected_ids] - np.log(np.exp(scores).sum())
    error = float(np.abs(values.numpy() - expected).max())
    if not error <= _LOGPROB_TOLERANCE:
        raise CheckFailure(
            f"a logprob is off by {error:.2g}, where {_LOGPROB_TOLERANCE} is allowed"
        )
    return error
