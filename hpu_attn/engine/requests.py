"""The running requests, kept up to date from each step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.planning.batch import Ints, ceil_div, first_visible
from hpu_attn.engine.pooler import PoolingParams
from hpu_attn.engine.sampling import Logprobs, SamplingParams
from hpu_attn.engine.step import BlockIds, Image, Step
from hpu_attn.engine.token_table import TokenRun

_NO_ROW = -1


class ScoredPiece(NamedTuple):
    """Some of a prompt's logprobs, on their way to the host."""

    positions: Ints
    rows: Ints  # of the result, for each position
    wait: Callable[[], Logprobs[np.ndarray]]


@dataclass(eq=False, slots=True)
class Request:
    id: str
    params: SamplingParams
    prompt_len: int
    adapter: str | None
    pooling: PoolingParams
    # [tables, blocks], in the scheduler's ids. Those that have left a table's window mean nothing.
    block_table: Ints
    images: Sequence[Image] = ()
    row: int = _NO_ROW  # in the token table; a preempted request has none
    scored_pieces: list[ScoredPiece] | None = None  # a list while it owes its prompt's logprobs


class ScheduledStep(NamedTuple):
    """A step with its requests. Each array has one number for each request, in the step's order."""

    step: Step
    requests: list[Request]
    rows: Ints  # in the token table
    num_drafts: Ints
    most_lags: Ints  # by how much it may lie before its `num_computed_tokens`; see `Lags`
    num_samples: Ints  # one for the next token and one for each draft; none within a prompt
    scoring: list[int]  # the requests that owe their prompt's logprobs
    only_decodes: bool  # Every request computes one token and samples the next.

    @property
    def is_decode(self) -> np.ndarray:
        """Marks the requests that compute no more than one token and their drafts."""
        return np.equal(self.step.num_scheduled_tokens, 1 + self.num_drafts)


class Update(NamedTuple):
    """A step, and what the device has to learn before it can run."""

    scheduled: ScheduledStep
    admitted: list[Request]  # those that have just got a row
    token_runs: list[TokenRun]  # which the token table lacks
    fresh_blocks: Ints  # [tables, blocks]: just allocated, so their old content is void


class Requests:
    def __init__(self, max_requests: int, block_size: int, num_tables: int) -> None:
        self._block_size = block_size
        self._no_blocks = np.zeros((num_tables, 0), np.int64)
        self._by_id: dict[str, Request] = {}
        # The KV pool fills a request's blocks before the request itself comes here.
        self._loaded_blocks: dict[str, Ints] = {}
        self._free_rows = list(reversed(range(max_requests)))
        self._num_steps = 0
        # These three go by row.
        self._admitted_len = np.zeros(max_requests, np.int64)
        self._last_step = np.zeros(max_requests, np.int64)
        self._num_computed = np.zeros(max_requests + 1, np.int64)  # The last serves _NO_ROW.

    def update(self, step: Step) -> Update:
        self._num_steps += 1
        self._remove_and_add(step)
        requests = [self._by_id[id] for id in step.request_ids]
        fresh_blocks = self._update_blocks(step)
        admitted = [request for request in requests if request.row == _NO_ROW]
        token_runs = []
        for request in admitted:
            request.row = self._take_row(requests)
            history = step.histories[request.id]
            self._admitted_len[request.row] = len(history)
            token_runs.append(TokenRun(request.row, 0, history))
        scheduled = self._schedule(step, requests)
        if step.drafts or step.relayed_tokens:
            token_runs += _relayed_and_drafted(step, requests)
        return Update(scheduled, admitted, token_runs, fresh_blocks)

    def advance(self, scheduled: ScheduledStep, added_blocks: Mapping[str, BlockIds]) -> Ints:
        """Do what `update` would for a steady decode. Gives the added blocks, in their order."""
        self._num_computed[scheduled.rows] = scheduled.step.num_computed_tokens
        return self._append_blocks(added_blocks)

    def blocks_in_use(self, table: int, window: int | None) -> Ints:
        """Give those of every running or loaded request, whether or not it is in this step."""
        first_by_row = (first_visible(self._num_computed, window) // self._block_size).tolist()
        blocks = [self._no_blocks[table]]
        for request in self._by_id.values():
            blocks.append(request.block_table[table, first_by_row[request.row] :])
        for block_table in self._loaded_blocks.values():
            loaded = block_table[table]
            blocks.append(loaded[loaded >= 0])
        return np.concatenate(blocks)

    def _remove_and_add(self, step: Step) -> None:
        for id in (*step.finished, *step.preempted, *step.new):
            if request := self._by_id.get(id):
                self._release_row(request)
                request.block_table = self._no_blocks
        for id in step.finished:
            self._by_id.pop(id, None)
            self._loaded_blocks.pop(id, None)
        for id, new in step.new.items():
            request = Request(
                id, new.params, new.prompt_len, new.adapter, new.pooling, self._no_blocks
            )
            if new.params.prompt_logprobs is not None:
                request.scored_pieces = []
            self._by_id[id] = request
        for id, images in step.images.items():
            self._by_id[id].images = images

    def _schedule(self, step: Step, requests: list[Request]) -> ScheduledStep:
        rows = np.array([request.row for request in requests], np.int64)
        self._last_step[rows] = self._num_steps
        most_lags = np.zeros_like(rows)
        if step.unsettled_drafts:
            most_lags[:] = [step.unsettled_drafts.get(id, 0) for id in step.request_ids]
        self._num_computed[rows] = step.num_computed_tokens - most_lags
        num_drafts = np.zeros_like(rows)
        if step.drafts:
            num_drafts[:] = [len(step.drafts.get(id, ())) for id in step.request_ids]
        # A request samples once it has caught up with the tokens that it was admitted with.
        has_caught_up = step.seq_lens - num_drafts >= self._admitted_len[rows]
        num_samples = has_caught_up * (1 + num_drafts)
        scoring = [i for i, request in enumerate(requests) if request.scored_pieces is not None]
        only_decodes = bool(
            requests and not scoring and num_samples.all() and step.num_scheduled_tokens.max() == 1
        )
        return ScheduledStep(
            step, requests, rows, num_drafts, most_lags, num_samples, scoring, only_decodes
        )

    def _update_blocks(self, step: Step) -> Ints:
        """Gives the fresh blocks."""
        fresh = []
        for id, block_ids in step.loaded_blocks.items():
            self._loaded_blocks[id] = np.array(block_ids, np.int64)
            fresh.append(self._loaded_blocks[id])
        if step.block_tables:
            computed = dict(zip(step.request_ids, step.num_computed_tokens.tolist(), strict=True))
            for id, block_ids in step.block_tables.items():
                block_table = np.array(block_ids, np.int64)
                self._by_id[id].block_table = block_table
                self._loaded_blocks.pop(id, None)
                num_cached = ceil_div(computed[id], self._block_size)
                fresh.append(block_table[:, num_cached:])
        fresh.append(self._append_blocks(step.added_blocks))
        return np.concatenate(fresh, 1)

    def _append_blocks(self, added_blocks: Mapping[str, BlockIds]) -> Ints:
        fresh = [self._no_blocks]
        for id, block_ids in added_blocks.items():
            request = self._by_id[id]
            added = np.array(block_ids, np.int64)
            request.block_table = np.concatenate([request.block_table, added], 1)
            fresh.append(added)
        return np.concatenate(fresh, 1)

    def _take_row(self, in_step: Sequence[Request]) -> int:
        if not self._free_rows:
            # A streaming session holds its row while it waits for input, and then comes anew.
            waiting = [
                request
                for request in self._by_id.values()
                if request.row != _NO_ROW and request not in in_step
            ]
            self._release_row(min(waiting, key=lambda request: self._last_step[request.row]))
        return self._free_rows.pop()

    def _release_row(self, request: Request) -> None:
        if request.row != _NO_ROW:
            self._free_rows.append(request.row)
            request.row = _NO_ROW


def _relayed_and_drafted(step: Step, requests: Sequence[Request]) -> list[TokenRun]:
    starts = step.num_computed_tokens.tolist()
    seq_lens = step.seq_lens.tolist()
    runs = []
    for request, start, seq_len in zip(requests, starts, seq_lens, strict=True):
        if relayed := step.relayed_tokens.get(request.id):
            runs.append(TokenRun(request.row, start, relayed))
        drafts = step.drafts.get(request.id)
        if drafts and drafts[0] >= 0:
            runs.append(TokenRun(request.row, seq_len - len(drafts), drafts))
    return runs
