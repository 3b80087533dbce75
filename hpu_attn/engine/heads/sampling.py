"""The head that gives each request its next token, and checks its drafts."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from hpu_attn.attention.planning.batch import Ints, ranges, starts_of
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.drafting.verifier import Verifier
from hpu_attn.engine.heads.base import Head
from hpu_attn.engine.heads.lm_head import LmHead, Sampled
from hpu_attn.engine.heads.prompt_logprobs import score_prompts
from hpu_attn.engine.requests import Request, ScheduledStep
from hpu_attn.engine.sampling import FAILURES, GrammarRows, Logprobs, requested_logprobs
from hpu_attn.engine.step import Grammar, StepOutput, TokenLogprobs, WaitForOutput


class SamplingHead(Head):
    """It has a `verifier` if steps may bring drafts."""

    def __init__(self, lm_head: LmHead, verifier: Verifier | None) -> None:
        self.lm_head = lm_head
        self._verifier = verifier

    def admit(self, request: Request) -> None:
        request.params = self.lm_head.sampler.admit(request.row, request.params, request.prompt_len)
        # Lazy mode would otherwise compile these writes anew with whatever is queued after them.
        self.lm_head.device.runtime.launch()

    def prepare(self, scheduled: ScheduledStep) -> None:
        if self._verifier and scheduled.requests:
            self._verifier.begin(scheduled)

    def start(self, scheduled: ScheduledStep, grammar: Grammar | None) -> WaitForOutput:
        request_ids = scheduled.step.request_ids
        prompts = score_prompts(scheduled, self.lm_head) if scheduled.scoring else []
        if not (scheduled.only_decodes or scheduled.num_samples.any()):
            return lambda: StepOutput(request_ids, [[] for _ in request_ids])
        wait_for_tokens = self._sample(scheduled, grammar)
        wait_for_accepted = None
        if scheduled.step.drafts:
            assert self._verifier is not None
            wait_for_accepted = self._verifier.accept(scheduled, self.lm_head.tokens)

        def wait() -> StepOutput:
            num_accepted = wait_for_accepted() if wait_for_accepted else scheduled.num_drafts
            output = _output(scheduled, wait_for_tokens(), num_accepted)
            for prompt in prompts:
                output.prompt_logprobs[prompt.request.id] = prompt.wait()
            return output

        return wait

    def graphs(self) -> list[Graph]:
        verifying = self._verifier.graphs(self.lm_head.tokens) if self._verifier else []
        return self.lm_head.graphs() + verifying

    def largest_graphs(self) -> list[Graph]:
        return self.lm_head.largest_graphs()

    def warm_up_downloads(self) -> None:
        self.lm_head.warm_up_downloads()
        if self._verifier:
            self._verifier.warm_up_downloads()

    def _sample(self, scheduled: ScheduledStep, grammar: Grammar | None) -> Callable[[], Sampled]:
        step = scheduled.step
        grammar_rows = _grammar_rows(scheduled, grammar) if grammar else None
        if scheduled.only_decodes:
            step_indices = np.arange(len(scheduled.rows))
            return self.lm_head.sample(step_indices, scheduled.rows, step.seq_lens, grammar_rows)
        # A request samples after its last tokens: the one before its drafts, and each draft.
        counts = scheduled.num_samples
        step_indices = ranges(step.num_scheduled_tokens.cumsum() - counts, counts)
        lengths = ranges(step.seq_lens - counts + 1, counts)
        return self.lm_head.sample(
            step_indices, scheduled.rows.repeat(counts), lengths, grammar_rows
        )


def _grammar_rows(scheduled: ScheduledStep, grammar: Grammar) -> GrammarRows:
    index_of = {id: i for i, id in enumerate(scheduled.step.request_ids)}
    constrained = np.array([index_of[id] for id in grammar.request_ids], np.int64)
    num_masks = 1 + scheduled.num_drafts[constrained]
    if grammar.stride:
        num_masks[:] = grammar.stride
    counts = scheduled.num_samples[constrained]
    return GrammarRows(
        rows=ranges(starts_of(scheduled.num_samples)[constrained], counts),
        bitmask=grammar.bitmask[ranges(starts_of(num_masks), counts)],
    )


def _output(scheduled: ScheduledStep, sampled: Sampled, num_accepted: Ints) -> StepOutput:
    step = scheduled.step
    tokens = sampled.tokens[: scheduled.num_samples.sum()]
    output = StepOutput(step.request_ids, _by_request(tokens, scheduled))
    for i in scheduled.num_drafts.nonzero()[0]:
        del output.tokens[i][num_accepted[i] + 1 :]
    if np.count_nonzero(tokens < 0):
        _take_out_failures(output)
    if sampled.logprobs:
        _add_logprobs(output, scheduled, sampled.logprobs)
    return output


def _by_request(tokens: np.ndarray, scheduled: ScheduledStep) -> list[list[int]]:
    if scheduled.only_decodes:
        return tokens[:, None].tolist()
    flat = tokens.tolist()
    bounds = [0, *scheduled.num_samples.cumsum().tolist()]
    return [flat[start:stop] for start, stop in pairwise(bounds)]


def _take_out_failures(output: StepOutput) -> None:
    """The verifier accepts no draft before a failure, so that is its request's only token."""
    for id, tokens in zip(output.request_ids, output.tokens, strict=True):
        if tokens and tokens[0] < 0:
            output.failures[id] = FAILURES[tokens.pop()]


def _add_logprobs(
    output: StepOutput, scheduled: ScheduledStep, logprobs: Logprobs[np.ndarray]
) -> None:
    first_rows = starts_of(scheduled.num_samples).tolist()
    for request, first, tokens in zip(scheduled.requests, first_rows, output.tokens, strict=True):
        if not request.params.wants_logprobs:
            continue
        entries = []
        for row in range(first, first + len(tokens)):
            token_ids, values = requested_logprobs(logprobs, row, request.params)
            entries.append(TokenLogprobs(token_ids, values, logprobs.ranks[row]))
        output.logprobs[request.id] = entries
