"""The sampler alone, at the size of Llama 3's vocabulary."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hpu_attn.device.uploads import uploaded
from hpu_attn.engine.sampling import Sampler, SamplerConfig, SamplingParams
from hpu_attn.tools.bench.harness import Harness, WrongResultError
from hpu_attn.tools.bench.results import Row

_VOCABULARY = 128_256
_DEVIATION = 3  # of the logits
_MASS_TOLERANCE = 1e-3
_REQUESTS = {
    "greedy": SamplingParams(temperature=0),
    "top-k and top-p": SamplingParams(temperature=0.7, top_k=50, top_p=0.9),
    "top-p": SamplingParams(temperature=0.7, top_p=0.9),
}


def sampler(harness: Harness) -> Iterator[Row]:
    """Greedy, with top-k and top-p, and with top-p alone, from logits in bfloat16."""
    row_counts = (1, 16) if harness.on_cpu else (1, 64, 256)
    for rows in (2,) if harness.quick else row_counts:
        generator = torch.Generator().manual_seed(0)
        logits = (_DEVIATION * torch.randn(rows, _VOCABULARY, generator=generator)).bfloat16()
        rivals = {}
        for name, params in _REQUESTS.items():
            rivals[name] = _served(harness, logits, params)
            check_tokens(name, rivals[name]().cpu().long(), logits, params)
        ms = harness.race(rivals, queued=harness.queue_length)
        yield Row({"vocabulary": _VOCABULARY, "rows": rows}, ms)


def check_tokens(name: str, tokens: Tensor, logits: Tensor, params: SamplingParams) -> None:
    """Raise unless each row's token is among those that the request's filters leave."""
    top_k = 1 if params.is_greedy else params.top_k
    for token, row in zip(tokens.tolist(), logits.double(), strict=True):
        is_right = 0 <= token < len(row)
        if is_right and top_k > 0:
            row = row.masked_fill(row < row.topk(top_k).values[-1], -torch.inf)
            is_right = bool(row[token].isfinite())
        if is_right and not params.is_greedy:
            likelier_mass = (row / params.temperature).softmax(0)[row > row[token]].sum()
            is_right = bool(likelier_mass < params.top_p + _MASS_TOLERANCE)
        if not is_right:
            raise WrongResultError(f"The {name} sampler gave token {token}, which it must not.")


def _served(harness: Harness, logits: Tensor, params: SamplingParams) -> Callable[[], Tensor]:
    """Give the variant of the sampler that would serve a batch of such requests."""
    where = harness.device.torch_device
    rows = len(logits)
    sampler = Sampler(SamplerConfig(_VOCABULARY, rows), where)
    for row in range(rows):
        sampler.admit(row, replace(params, seed=row), prompt_len=1)
    on_host, least_variant = sampler.prepare(np.arange(rows), np.ones(rows, np.int64), rows)
    variant = least_variant
    if harness.device.graphs.by_default:
        variant = sampler.graph_variant(least_variant)
    inputs = uploaded(on_host, where)
    token_table = torch.zeros(rows, 1, dtype=torch.int32).to(where)
    logits = logits.to(where)
    return harness.as_served(lambda: sampler.sample(logits, inputs, token_table, variant).tokens)
