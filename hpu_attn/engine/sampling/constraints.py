"""The parameters that are lists of tokens, kept on the device in rows of a fixed width."""

from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.planning.batch import Array
from hpu_attn.engine.programs import padded
from hpu_attn.engine.sampling.config import MAX_LOGPROB_TOKEN_IDS, SamplerConfig
from hpu_attn.engine.sampling.params import FLOAT32_MAX, SamplingParams


class Constraints(NamedTuple, Generic[Array]):
    """These are one request's NumPy arrays, or tensors with a row for each of several requests."""

    bias: Array  # float32 [vocabulary]; -inf for a token that is never allowed
    min_tokens_bitmask: Array  # int32 [bitmask words]: the tokens allowed before the minimum length
    bad_word_tokens: Array  # int32 [max_bad_word_tokens]: the words of several tokens, end to end
    # Beside a word's last token is the number of tokens before it. Beside each of those is its
    # negative index in an output that the last token would complete. Padding is 0.
    bad_word_offsets: Array
    logprob_token_ids: Array  # int32 [MAX_LOGPROB_TOKEN_IDS]


class ConstraintRows:
    """A row for each request, and a last, neutral one.

    All requests without such parameters share that one, so admitting them writes nothing to the
    device. A row is written before it is read, so on the CPU the unused ones take no memory.
    """

    def __init__(self, config: SamplerConfig, device: torch.device | str) -> None:
        self._config = config
        tensors = []
        for array in _constraints_of(SamplingParams(), config):
            dtype = torch.from_numpy(array).dtype
            tensors.append(
                torch.empty(config.max_requests + 1, len(array), dtype=dtype, device=device)
            )
        self.tensors: Constraints[Tensor] = Constraints(*tensors)
        self.write(config.max_requests, SamplingParams())

    @torch.inference_mode()
    def write(self, row: int, params: SamplingParams) -> None:
        # The row is a tensor, since a Gaudi would compile a write for each constant offset.
        index = torch.full((1,), row).to(self.tensors.bias.device)
        for tensor, array in zip(self.tensors, _constraints_of(params, self._config), strict=True):
            tensor.index_copy_(0, index, torch.from_numpy(array[None]).to(tensor.device))

    def select(self, rows: Tensor) -> Constraints[Tensor]:
        return Constraints(*[tensor.index_select(0, rows) for tensor in self.tensors])


def _constraints_of(params: SamplingParams, config: SamplerConfig) -> Constraints[np.ndarray]:
    bias = np.zeros(config.vocab_size, np.float32)
    bias[list(params.logit_bias)] = [
        value if value >= -FLOAT32_MAX else -np.inf for value in params.logit_bias.values()
    ]
    if params.allowed_token_ids:
        allowed = np.zeros(config.vocab_size, bool)
        allowed[list(params.allowed_token_ids)] = True
        bias[~allowed] = -np.inf
    bias[params.banned_token_ids] = -np.inf

    allowed_early = np.ones(32 * config.bitmask_words, bool)
    allowed_early[list(params.held_back_token_ids)] = False

    word_tokens: list[int] = []
    word_offsets: list[int] = []
    for word in params.long_bad_words:
        word_tokens += word
        word_offsets += range(1 - len(word), 0)
        word_offsets.append(len(word) - 1)
    width = config.max_bad_word_tokens
    chosen_ids = np.array(params.logprob_token_ids, np.int32)
    return Constraints(
        bias=bias,
        min_tokens_bitmask=np.packbits(allowed_early, bitorder="little").view("<i4"),
        bad_word_tokens=padded(np.array(word_tokens, np.int32), width, 0),
        bad_word_offsets=padded(np.array(word_offsets, np.int32), width, 0),
        logprob_token_ids=padded(chosen_ids, MAX_LOGPROB_TOKEN_IDS, 0),
    )
