"""The parameters that are lists of tokens, kept on the device in rows of a fixed width."""

from typing import Any, NamedTuple

import numpy as np
import torch

from hpu_attn.engine.sampling.config import MAX_LOGPROB_TOKEN_IDS, SamplerConfig
from hpu_attn.engine.sampling.params import FLOAT32_MAX, SamplingParams


class Constraints(NamedTuple):
    """These are one request's NumPy arrays, or tensors with a row for each request.

    The tensors end with a neutral row, which all requests without such parameters share. So
    admitting those writes nothing to the device.
    """

    bias: Any  # float32 [vocabulary]; -inf for a token that is never allowed
    min_tokens_bitmask: Any  # int32 [bitmask words]: the tokens allowed before the minimum length
    bad_word_tokens: Any  # int32 [max_bad_word_tokens]: the words of several tokens, end to end
    # Beside a word's last token is the number of tokens before it. Beside each of those is its
    # negative index in an output that the last token would complete. Padding is 0.
    bad_word_offsets: Any
    logprob_token_ids: Any  # int32 [MAX_LOGPROB_TOKEN_IDS]

    @classmethod
    def of_request(cls, params: SamplingParams, config: SamplerConfig) -> "Constraints":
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

        words = params.long_bad_words
        tokens = [token for word in words for token in word]
        offsets = [i for word in words for i in (*range(1 - len(word), 0), len(word) - 1)]
        return cls(
            bias,
            np.packbits(allowed_early, bitorder="little").view("<i4"),
            _padded(tokens, config.max_bad_word_tokens),
            _padded(offsets, config.max_bad_word_tokens),
            _padded(list(params.logprob_token_ids), MAX_LOGPROB_TOKEN_IDS),
        )

    @classmethod
    def allocate(cls, config: SamplerConfig, device: torch.device | str) -> "Constraints":
        """A row is written before it is read, so on the CPU the unused ones take no memory."""
        neutral, rows = cls.of_request(SamplingParams(), config), config.max_requests + 1
        tensors = cls._make(
            torch.empty(rows, len(array), dtype=torch.from_numpy(array).dtype, device=device)
            for array in neutral
        )
        tensors.write(config.max_requests, neutral)
        return tensors

    @torch.inference_mode()
    def write(self, row: int, request: "Constraints") -> None:
        # The row is a tensor, since a Gaudi would compile a write for each constant offset.
        index = torch.full((1,), row).to(self.bias.device)
        for tensor, array in zip(self, request, strict=True):
            tensor.index_copy_(0, index, torch.from_numpy(array[None]).to(tensor.device))


def _padded(values: list[int], width: int) -> np.ndarray:
    array = np.zeros(width, np.int32)
    array[: len(values)] = values
    return array
