"""Draft tokens from vLLM's n-gram proposer."""

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.outputs import DraftTokenIds

from hpu_attn.errors import InputError
from hpu_attn.vllm_plugin.requests import Request


class Drafts:
    def __init__(self, config: VllmConfig) -> None:
        try:
            from vllm.v1.spec_decode.ngram_proposer import NgramProposer
        except ModuleNotFoundError as error:
            raise InputError(
                f"Speculation by ngram needs {error.name}. Install it with pip."
            ) from None
        self._proposer = NgramProposer(config)
        shape = config.scheduler_config.max_num_seqs, config.model_config.max_model_len
        self._tokens = np.zeros(shape, np.int32)
        self._rows: list[tuple[Request, int] | None] = [None] * shape[0]  # what each row holds
        # numba compiles on the first real call, which must not be a request's.
        self._proposer.propose(self._proposer.k, [[0]], np.ones(1, np.int32), self._tokens)

    def propose(self, requests: list[Request], count: int) -> DraftTokenIds:
        lengths = np.array([len(request.tokens) for request in requests], np.int32)
        for row, request in enumerate(requests):
            held = self._rows[row]
            # The last token held may have been dropped since.
            start = held[1] - 1 if held and held[0] is request else 0
            news = request.tokens[start : self._tokens.shape[1]]
            self._tokens[row, start : start + len(news)] = news
            self._rows[row] = request, start + len(news)
        last_tokens = [request.tokens[-1:] for request in requests]
        drafts = self._proposer.propose(count, last_tokens, lengths, self._tokens)
        return DraftTokenIds([request.id for request in requests], drafts)
