"""The logprobs of prompts, which are scored chunk by chunk and joined at a prompt's end."""

from typing import NamedTuple

import numpy as np

from hpu_attn.attention.planning.batch import Ints, ranges, starts_of
from hpu_attn.engine.heads.lm_head import LmHead
from hpu_attn.engine.requests import Request, ScheduledStep, ScoredPiece
from hpu_attn.engine.sampling import top_logprobs
from hpu_attn.engine.step import TokenLogprobs


class ScoredPrompt(NamedTuple):
    """A prompt all of whose pieces are on their way to the host."""

    request: Request
    pieces: list[ScoredPiece]

    def wait(self) -> TokenLogprobs:
        count = self.request.params.prompt_logprobs or 0
        # A preempted request scores its prompt again, and the later pieces replace the earlier.
        by_position = {}
        for piece in self.pieces:
            logprobs = piece.wait()
            for row, position in zip(piece.rows.tolist(), piece.positions.tolist(), strict=True):
                token_ids, values = top_logprobs(logprobs, row, count)
                by_position[position] = TokenLogprobs(token_ids, values, logprobs.ranks[row])
        if not by_position:  # Nothing precedes the only token.
            token_ids = np.zeros((0, 1 + max(count, 0)), np.int32)
            return TokenLogprobs(token_ids, token_ids.astype(np.float32), token_ids[:, 0])
        in_order = [by_position[position] for position in range(self.request.prompt_len - 1)]
        return TokenLogprobs(
            token_ids=np.array([entry.token_ids for entry in in_order]),
            values=np.array([entry.values for entry in in_order]),
            rank=np.array([entry.rank for entry in in_order]),
        )


class _Positions(NamedTuple):
    """Each field has one number for each position that is scored."""

    requests: Ints  # which of the step's
    positions: Ints
    step_indices: Ints


def score_prompts(scheduled: ScheduledStep, lm_head: LmHead) -> list[ScoredPrompt]:
    """Score this step's chunk of each prompt that asks for it. Gives the prompts that end here."""
    scored = _positions_to_score(scheduled)
    for start in range(0, len(scored.positions), lm_head.prompt_rows):  # Prompts share each run.
        run = slice(start, start + lm_head.prompt_rows)
        _score(_Positions._make(field[run] for field in scored), scheduled, lm_head)
    finished = []
    for i in scheduled.scoring:
        request = scheduled.requests[i]
        if scheduled.num_samples[i]:
            finished.append(ScoredPrompt(request, request.scored_pieces or []))
            request.scored_pieces = None
    return finished


def _positions_to_score(scheduled: ScheduledStep) -> _Positions:
    step = scheduled.step
    requests = np.array(scheduled.scoring)
    # What follows a prompt's last token is sampled, and not scored.
    last_positions = np.array([scheduled.requests[i].prompt_len - 1 for i in scheduled.scoring])
    starts = step.num_computed_tokens[requests]
    counts = (np.minimum(step.seq_lens[requests], last_positions) - starts).clip(min=0)
    return _Positions(
        requests=requests.repeat(counts),
        positions=ranges(starts, counts),
        step_indices=ranges(starts_of(step.num_scheduled_tokens)[requests], counts),
    )


def _score(scored: _Positions, scheduled: ScheduledStep, lm_head: LmHead) -> None:
    requests = {i: scheduled.requests[i] for i in np.unique(scored.requests).tolist()}
    counts = [request.params.prompt_logprobs or 0 for request in requests.values()]
    most = -1 if -1 in counts else max(counts)  # -1 asks for the whole vocabulary.
    target_offsets = lm_head.table.offsets(scheduled.rows[scored.requests], scored.positions + 1)
    wait = lm_head.score(scored.step_indices, target_offsets, most)
    for i, request in requests.items():
        assert request.scored_pieces is not None
        rows = (scored.requests == i).nonzero()[0]
        request.scored_pieces.append(ScoredPiece(scored.positions[rows], rows, wait))
