"""Starts a step's sampling on the device, and later reads its results on the host."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from hpu_attn.attention.planning.batch import Ints, ranges, starts_of
from hpu_attn.engine.lm_head import LmHead
from hpu_attn.engine.requests import Request, Scheduled
from hpu_attn.engine.sampling import FAILURES, Logprobs
from hpu_attn.engine.step import Grammar, StepOutput, TokenLogprobs
from hpu_attn.engine.token_table import TokenTable


def start_sampling(
    scheduled: Scheduled, grammar: Grammar | None, head: LmHead, table: TokenTable
) -> Callable[[], StepOutput]:
    """The result waits for the device. It may be called from another thread, and a step later."""
    step, counts = scheduled.step, scheduled.sample_counts
    owed = _score_prompts(scheduled, head, table) if scheduled.scoring else []
    if scheduled.steady and not grammar:
        firsts = np.arange(len(counts))
        fetch = head.sample(firsts, scheduled.rows, step.starts + 1, None)
    elif counts.any():
        firsts = starts_of(counts)
        indices = ranges(step.counts.cumsum() - counts, counts)
        lengths = ranges(step.starts + step.counts - counts + 1, counts)
        masks = _grammar_rows(scheduled, firsts, grammar) if grammar else None
        fetch = head.sample(indices, scheduled.rows.repeat(counts), lengths, masks)
    else:
        return lambda: StepOutput(step.ids, [[] for _ in step.ids])

    def wait() -> StepOutput:
        sampled, logprobs = fetch()
        sampled = sampled[: counts.sum()]
        if scheduled.steady:
            output = StepOutput(step.ids, sampled[:, None].tolist())
        else:
            flat, bounds = sampled.tolist(), pairwise([*firsts.tolist(), len(sampled)])
            output = StepOutput(step.ids, [flat[start:stop] for start, stop in bounds])
        for i in scheduled.draft_counts.nonzero()[0]:
            _drop_after_a_rejection(output.tokens[i], step.drafts[step.ids[i]])
        if np.count_nonzero(sampled < 0):
            _take_out_failures(output)
        for i, request in enumerate(scheduled.requests if logprobs else ()):
            if logprobs and request.params.wants_logprobs:
                output.logprobs[request.id] = [
                    TokenLogprobs(*logprobs.requested(row, request.params), logprobs.ranks[row])
                    for row in range(firsts[i], firsts[i] + len(output.tokens[i]))
                ]
        output.prompt_logprobs = {x.id: _whole_prompt(x, pieces) for x, pieces in owed}
        return output

    return wait


def _score_prompts(
    scheduled: Scheduled, head: LmHead, table: TokenTable
) -> list[tuple[Request, list[Any]]]:
    """Score this step's share of each prompt, and return the pieces of those that it finishes."""
    step, finished, shares = scheduled.step, [], []
    for i in scheduled.scoring:
        request, start = scheduled.requests[i], step.starts[i]
        positions = np.arange(start, min(start + step.counts[i], request.prompt_len - 1))
        indices = step.counts[:i].sum() + positions - start
        targets = table.cells_at(request.row, positions + 1)
        shares.append(np.array([np.full_like(positions, i), positions, indices, targets]))
    rows = np.concatenate(shares, 1)
    for start in range(0, rows.shape[1], head.prompt_rows):  # Prompts share each run of the head.
        owners, positions, indices, targets = rows[:, start : start + head.prompt_rows]
        requests = {i: scheduled.requests[i] for i in np.unique(owners).tolist()}
        counts = [request.params.prompt_logprobs or 0 for request in requests.values()]
        fetch = head.score(indices, targets, -1 if -1 in counts else max(counts))
        for i, request in requests.items():
            assert request.prompt_pieces is not None
            own = (owners == i).nonzero()[0]
            request.prompt_pieces.append((own, positions[own], fetch))
    for request in [scheduled.requests[i] for i in scheduled.scoring if scheduled.sample_counts[i]]:
        finished.append((request, request.prompt_pieces or []))
        request.prompt_pieces = None
    return finished


def _whole_prompt(
    request: Request, pieces: list[tuple[Ints, Ints, Callable[[], Logprobs]]]
) -> TokenLogprobs:
    """A preempted request scores its prompt again, and the later pieces replace the earlier."""
    count, rows = request.params.prompt_logprobs or 0, {}
    for own, positions, fetch in pieces:
        logprobs = fetch()
        for row, position in zip(own.tolist(), positions.tolist(), strict=True):
            rows[position] = *logprobs.top(row, count), logprobs.ranks[row]
    if not rows:  # Nothing precedes the only token.
        ids = np.zeros((0, 1 + max(count, 0)), np.int32)
        return TokenLogprobs(ids, ids.astype(np.float32), ids[:, 0])
    in_order = (rows[position] for position in range(request.prompt_len - 1))
    return TokenLogprobs(*map(np.array, zip(*in_order, strict=True)))


def _grammar_rows(scheduled: Scheduled, firsts: Ints, grammar: Grammar) -> tuple[Ints, np.ndarray]:
    """The sampled rows that have a grammar, and their rows of its bitmask."""
    order = {id: i for i, id in enumerate(scheduled.step.ids)}
    constrained = np.array([order[id] for id in grammar.ids], np.int64)
    counts = scheduled.sample_counts[constrained]
    own = 1 + scheduled.draft_counts[constrained]
    masks = ranges(starts_of(np.full_like(own, grammar.stride) if grammar.stride else own), counts)
    return ranges(firsts[constrained], counts), grammar.bitmask[masks]


def _drop_after_a_rejection(tokens: list[int], drafts: Any) -> None:
    """A token stands if each earlier one came out as its draft, so drafts change no result."""
    pairs = enumerate(zip(tokens, drafts, strict=False))
    del tokens[1 + next((i for i, (token, draft) in pairs if token != draft), len(drafts)) :]


def _take_out_failures(output: StepOutput) -> None:
    """A failure after an accepted draft is left to the next step: the request may stop first."""
    for id, tokens in zip(output.ids, output.tokens, strict=True):
        if tokens and tokens[-1] < 0:  # It agrees with no draft, so it is the last.
            flag = tokens.pop()
            if not tokens:
                output.failures[id] = FAILURES[flag]
