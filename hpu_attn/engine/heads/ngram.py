"""Draft tokens by prompt lookup: what followed when a request's last tokens were seen before."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.engine.clock import HostClock
from hpu_attn.engine.drafting.verifier import Verifier
from hpu_attn.engine.heads.lm_head import LmHead
from hpu_attn.engine.heads.sampling import SamplingHead
from hpu_attn.engine.requests import ScheduledStep
from hpu_attn.engine.step import Grammar, WaitForOutput
from hpu_attn.engine.token_table import TokenRun


class NgramConfig(NamedTuple):
    """How many of a request's last tokens must match, and how many may."""

    shortest: int
    longest: int


class NgramDrafts:
    """It keeps a copy of the token table on the host, so it has to see each step's tokens."""

    def __init__(self, config: NgramConfig, rows: int, width: int, max_model_len: int) -> None:
        self._config = config
        self._max_model_len = max_model_len
        self._tokens = np.zeros((rows, width), np.int32)

    def write(self, runs: Iterable[TokenRun]) -> None:
        for run in runs:
            self._tokens[run.row, run.position : run.position + len(run.tokens)] = run.tokens

    def propose(self, row: int, length: int, count: int) -> list[int]:
        """Give up to `count` tokens that follow the earliest of the longest matches."""
        tokens = self._tokens[row, :length]
        match_ends = (tokens[:-1] == tokens[-1]).nonzero()[0]
        match_len = 1
        while match_len < min(self._config.longest, length):
            longer = match_ends[match_ends >= match_len]
            longer = longer[tokens[longer - match_len] == tokens[-1 - match_len]]
            if len(longer) == 0:
                break
            match_ends = longer
            match_len += 1
        if len(match_ends) == 0 or match_len < self._config.shortest:
            return []
        start = match_ends[0] + 1
        count = max(0, min(count, self._max_model_len - length))
        return tokens[start : start + count].tolist()


class NgramHead(SamplingHead):
    """It samples, and then proposes drafts. That is done on the host, so it waits for each step."""

    def __init__(
        self, lm_head: LmHead, verifier: Verifier | None, drafts: NgramDrafts, clock: HostClock
    ) -> None:
        super().__init__(lm_head, verifier)
        self._drafts = drafts
        self._clock = clock
        self._proposed: dict[str, list[int]] = {}

    def note_tokens(self, runs: Sequence[TokenRun]) -> None:
        self._drafts.write(runs)

    def start(self, scheduled: ScheduledStep, grammar: Grammar | None) -> WaitForOutput:
        wait = super().start(scheduled, grammar)
        with self._clock.paused():
            output = wait()
        step = scheduled.step
        lengths = (step.seq_lens - scheduled.num_drafts).tolist()
        self._proposed = {}
        for request, length, tokens in zip(scheduled.requests, lengths, output.tokens, strict=True):
            if tokens:
                self._drafts.write([TokenRun(request.row, length, tokens)])
                proposed = self._drafts.propose(
                    request.row, length + len(tokens), step.drafts_wanted
                )
                self._proposed[request.id] = proposed
        return lambda: output

    def take_drafts(self) -> dict[str, list[int]]:
        proposed = self._proposed
        self._proposed = {}
        return proposed
