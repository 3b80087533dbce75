"""The logprobs of given tokens and of the likeliest ones."""

from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.planning.batch import Array
from hpu_attn.engine.sampling.config import SamplerConfig
from hpu_attn.engine.sampling.largest import largest
from hpu_attn.engine.sampling.params import SamplingParams


class Logprobs(NamedTuple, Generic[Array]):
    """These are tensors on the device. Their copy on the host is NumPy arrays.

    The values are logits if the engine's `logprobs_mode` says so.
    """

    token_ids: Array  # int32 [rows, 1 + top_logprobs]: the row's token, then the likeliest in order
    values: Array  # float32, of the same shape
    ranks: Array  # int32 [rows]: how many tokens are at least as likely as the row's token
    chosen_values: Array | None  # float32 [rows, 128], for `logprob_token_ids`; None for a prompt
    all_values: Array | None = None  # float32 [rows, vocabulary], if `needs_all_logprobs`


def top_logprobs(
    logprobs: Logprobs[np.ndarray], row: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Give the ids and values of the row's token and of the `count` likeliest; -1 is all."""
    token_ids = logprobs.token_ids[row]
    values = logprobs.values[row]
    if logprobs.all_values is not None and not 0 <= count < len(values):
        all_values = logprobs.all_values[row]
        order = np.argsort(-all_values, kind="stable").astype(np.int32)
        token_ids = np.concatenate([token_ids[:1], order])
        values = all_values[token_ids]
    end = None if count == -1 else 1 + count
    return token_ids[:end], values[:end]


def requested_logprobs(
    logprobs: Logprobs[np.ndarray], row: int, params: SamplingParams
) -> tuple[np.ndarray, np.ndarray]:
    """Give the ids and values of the sampled token and of those that its request asked for."""
    chosen = params.logprob_token_ids
    if not chosen:
        return top_logprobs(logprobs, row, params.logprobs or 0)
    assert logprobs.chosen_values is not None
    token_ids = np.array([logprobs.token_ids[row, 0], *chosen], np.int32)
    values = np.concatenate([logprobs.values[row, :1], logprobs.chosen_values[row, : len(chosen)]])
    return token_ids, values


def compute_logprobs(
    logits: Tensor, tokens: Tensor, chosen: Tensor | None, keep_all: bool, config: SamplerConfig
) -> Logprobs[Tensor]:
    """Score tokens [rows, 1] under float32 logits [rows, vocabulary]."""
    scores = logits if config.logprobs_mode.endswith("logits") else logits.log_softmax(1)
    # A failed row's token is negative.
    token_ids = tokens.clamp(0, config.vocab_size - 1)
    values = scores.gather(1, token_ids.long())
    ranks = (scores >= values).int().sum(1, dtype=torch.int32)
    if config.top_logprobs:
        top = largest(scores, config.top_logprobs)
        token_ids = torch.cat([token_ids, top.indices], 1)
        values = torch.cat([values, top.values], 1)
    chosen_values = None if chosen is None else scores.gather(1, chosen.long())
    return Logprobs(token_ids, values, ranks, chosen_values, scores if keep_all else None)
