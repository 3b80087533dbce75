"""Builds a step of the sampler from a short description of each row."""

from dataclasses import dataclass, field

import numpy as np
import torch

from hpu_attn.engine.sampling import (
    GrammarRows,
    Logprobs,
    Sampler,
    SamplerConfig,
    SamplingInputs,
    SamplingParams,
)

MAX_LEN = 24


@dataclass
class Row:
    logits: object
    params: SamplingParams
    prompt: list = field(default_factory=lambda: [0])
    output: list = field(default_factory=list)
    grammar: list | None = None  # the tokens that it allows


def bitmask_of(allowed, vocab_size):
    words = np.zeros(-(-vocab_size // 32), np.uint32)
    for token in allowed:
        words[token // 32] |= np.uint32(1 << token % 32)
    return words.view(np.int32)


def on_device(inputs, device="cpu"):
    return SamplingInputs._make(torch.tensor(array).to(device) for array in inputs)


def on_host(logprobs):
    return Logprobs._make(None if x is None else x.cpu().numpy() for x in logprobs)


def new_sampler(rows, device="cpu", **config):
    config = {"max_requests": len(rows), "max_bad_word_tokens": 64} | config
    return Sampler(SamplerConfig(len(rows[0].logits), **config), device)


def prepare(sampler, rows, padding=0, device="cpu"):
    """Admit the rows, last table row first, and give the arguments of `Sampler.sample`."""
    vocab_size, requests = sampler.config.vocab_size, sampler.config.max_requests
    # What lies past a row's length is stale: real tokens, and values that are none.
    table = torch.tensor([1, -3, 2, 10**9], dtype=torch.int32).repeat(requests, MAX_LEN // 4)
    table_rows = requests - 1 - np.arange(len(rows))
    lengths = np.array([len(row.prompt + row.output) for row in rows])
    for row, table_row, length in zip(rows, table_rows, lengths, strict=True):
        sampler.admit(table_row, row.params, len(row.prompt))
        table[table_row, :length] = torch.tensor(row.prompt + row.output)
    masked = [i for i, row in enumerate(rows) if row.grammar is not None]
    masks = np.array([bitmask_of(rows[i].grammar, vocab_size) for i in masked])
    inputs, variant = sampler.prepare(
        table_rows, lengths, len(rows) + padding, GrammarRows(np.array(masked), masks)
    )
    logits = torch.full((len(rows) + padding, vocab_size), torch.nan)
    logits[: len(rows)] = torch.tensor(np.array([row.logits for row in rows], np.float32))
    return logits.to(device), on_device(inputs, device), table.to(device), variant


def run(rows, **config):
    sampler = new_sampler(rows, **config)
    return sampler.sample(*prepare(sampler, rows))


def random_rows(seed, count, vocab_size=300):
    """Each row has a random share of the parameters, about tokens that it is likely to pick."""
    rng = np.random.default_rng(seed)

    def row():
        logits = rng.normal(0, 2, vocab_size).astype(np.float32)
        likely = np.argsort(-logits)[:6]

        def few(least, most):
            return rng.choice(likely, rng.integers(least, most + 1)).tolist()

        def many():
            return rng.choice(vocab_size, vocab_size // 2, replace=False).tolist()

        prompt, output = few(1, 8), few(0, 8)
        options = {
            "top_k": int(rng.choice([1, 5, 40, vocab_size + 1])),
            "top_p": rng.uniform(0.1, 1),
            "min_p": rng.uniform(0, 0.3),
            "presence_penalty": rng.uniform(-2, 2),
            "frequency_penalty": rng.uniform(-2, 2),
            "repetition_penalty": rng.uniform(0.5, 2),
            "logit_bias": {token: rng.normal(0, 3) for token in few(1, 4)},
            "allowed_token_ids": many(),
            "bad_words": [few(1, 3), few(2, 3)]
            + [(prompt + output)[-n:] + few(1, 1) for n in (1, 2, 4)],
            "min_tokens": int(rng.integers(1, 8)),
            "stop_token_ids": few(1, 3),
            "logprobs": int(rng.integers(0, 6)),
        }
        share = rng.choice([0, 0.2, 0.6])
        options = {name: value for name, value in options.items() if rng.random() < share}
        if "logprobs" not in options and rng.random() < share:
            options["logprob_token_ids"] = few(1, 4)
        temperature = float(rng.choice([0, 0.5, 1, 1.7]))
        params = SamplingParams(temperature, seed=int(rng.integers(2**62)), **options)
        return Row(logits, params, prompt, output, many() if rng.random() < share else None)

    return [row() for _ in range(count)]
