"""The running requests, kept up to date from each step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hpu_attn.attention.cache.groups import CacheGroup
from hpu_attn.attention.planning.batch import Batch, Ints, ceil_div, first_visible, starts_of
from hpu_attn.engine.sampling import SamplingParams
from hpu_attn.engine.step import Blocks, Step
from hpu_attn.engine.token_table import Run

# Takes a row of the token table, the parameters and the prompt's length. Gives those with a seed.
Admit = Callable[[int, SamplingParams, int], SamplingParams]


@dataclass(eq=False, slots=True)
class Request:
    id: str
    params: SamplingParams
    prompt_len: int
    blocks: Ints  # [tables, columns]. Those that have left a table's window mean nothing.
    row: int = -1  # in the token table; none while it is preempted
    # While it owes its prompt's logprobs: the pieces that are on their way to the host.
    prompt_pieces: list[Any] | None = None
    adapter: str | None = None


class Scheduled(NamedTuple):
    """A step's requests in order, with an array for each number of theirs."""

    step: Step
    requests: list[Request]
    rows: Ints
    draft_counts: Ints
    sample_counts: Ints  # one for the next token and one for each draft; none within a prompt
    scoring: list[int]  # which of them owe their prompt's logprobs
    # In a steady step, the last step's requests each decode one more token. Then: which of them
    # begin a block, and the scheduler's ids of those blocks, as [tables, blocks].
    steady: tuple[Ints, Ints] | None = None


class Requests:
    def __init__(self, max_requests: int, block_size: int, tables: int, admit: Admit) -> None:
        self._block_size, self._admit = block_size, admit
        self._no_blocks = np.zeros((tables, 0), np.int64)
        self._by_id: dict[str, Request] = {}
        # By request: blocks that the KV pool has filled, before the request itself comes here.
        self._loaded: dict[str, Ints] = {}
        self._free_rows = list(reversed(range(max_requests)))
        # By row: the tokens that were known at admission, and the last step that was scheduled.
        self._known, self._last_step = np.zeros((2, max_requests), np.int64)
        self._starts = np.zeros(max_requests + 1, np.int64)  # in that step; 0 for row -1
        self._steps = 0
        self._decoded: Scheduled | None = None  # the last step, if it only decoded

    def update(self, step: Step) -> tuple[Scheduled, Ints, list[Run]]:
        """Also gives each block table's fresh blocks, and the tokens that the token table lacks."""
        if steady := self._follow(step):
            self._starts[steady.rows] = step.starts
            return steady, self._update_blocks(step), []
        self._steps += 1
        for id in (*step.finished, *step.preempted, *step.new):
            if request := self._by_id.get(id):
                self._release_row(request)
                request.blocks = self._no_blocks
        for id in step.finished:
            self._by_id.pop(id, None)
            self._loaded.pop(id, None)
        for id, (params, prompt_len, adapter) in step.new.items():
            pieces: list[Any] | None = None if params.prompt_logprobs is None else []
            self._by_id[id] = Request(
                id, params, prompt_len, self._no_blocks, prompt_pieces=pieces, adapter=adapter
            )
        requests = [self._by_id[id] for id in step.ids]
        fresh, runs = self._update_blocks(step), self._seat(requests, step)
        rows = np.array([request.row for request in requests], np.int64)
        self._last_step[rows], self._starts[rows] = self._steps, step.starts
        drafts = np.zeros_like(rows)
        if step.drafts or step.relayed_tokens:
            for i, id in enumerate(step.ids):
                own, start = step.drafts.get(id, ()), step.starts[i]
                drafts[i] = len(own)
                runs.append(Run(rows[i], start, step.relayed_tokens.get(id, ())))
                runs.append(Run(rows[i], start + step.counts[i] - len(own), own))
        samples = (step.starts + step.counts - drafts >= self._known[rows]) * (1 + drafts)
        scoring = [i for i, request in enumerate(requests) if request.prompt_pieces is not None]
        scheduled = Scheduled(step, requests, rows, drafts, samples, scoring)
        decodes = step.ids and not scoring and samples.all() and step.counts.max() == 1
        self._decoded = scheduled if decodes else None
        return scheduled, fresh, [run for run in runs if len(run.tokens)]

    def blocks_in_use(self, group: CacheGroup) -> Ints:
        """Those of every running or loaded request, whether or not it is in this step."""
        first = (first_visible(self._starts, group.window) // self._block_size).tolist()
        running = [x.blocks[group.table, first[x.row] :] for x in self._by_id.values()]
        loaded = [x[group.table][x[group.table] >= 0] for x in self._loaded.values()]
        return np.concatenate([self._no_blocks[0], *running, *loaded])

    def batch(self, scheduled: Scheduled, group: CacheGroup, physical: Ints | None) -> Batch:
        """`physical` gives the block in the cache for each of the scheduler's ids."""
        step, size, table = scheduled.step, self._block_size, group.table
        lengths = step.starts + step.counts
        # Blocks may also be allocated ahead, as for drafts.
        first, stop = first_visible(step.starts, group.window) // size, ceil_div(lengths, size)
        seen = zip(scheduled.requests, first.tolist(), stop.tolist(), strict=True)
        blocks = np.concatenate([request.blocks[table, a:b] for request, a, b in seen])
        blocks = blocks if physical is None else physical[blocks]
        starts = starts_of(stop - first) - first
        return Batch(blocks, starts, lengths, step.counts, size, group.window)

    def _follow(self, step: Step) -> Scheduled | None:
        last = self._decoded
        comes = step.new or step.block_tables or step.loaded_blocks or step.relayed_tokens
        if not last or comes or step.finished or step.preempted or step.ids != last.step.ids:
            return None
        if np.count_nonzero((step.starts - last.step.starts != 1) | (step.counts != 1)):
            return None
        growing = (step.starts % self._block_size == 0).nonzero()[0]
        added = [self._by_table(step.added_blocks.get(step.ids[i], ())) for i in growing.tolist()]
        if len(added) != len(step.added_blocks) or any(x.shape[1] != 1 for x in added):
            return None  # Some are allocated ahead, as for drafts.
        blocks = np.concatenate(added, 1) if added else self._no_blocks
        self._decoded = Scheduled(step, *last[1:-1], (growing, blocks))
        return self._decoded

    def _update_blocks(self, step: Step) -> Ints:
        fresh = [self._no_blocks]
        for id, blocks in step.loaded_blocks.items():
            self._loaded[id] = self._by_table(blocks)
            fresh.append(self._loaded[id])
        starts = dict(zip(step.ids, step.starts.tolist(), strict=True)) if step.block_tables else {}
        for id, blocks in step.block_tables.items():
            tables = self._by_id[id].blocks = self._by_table(blocks)
            fresh.append(tables[:, ceil_div(starts[id], self._block_size) :])
            self._loaded.pop(id, None)
        for id, blocks in step.added_blocks.items():
            fresh.append(self._by_table(blocks))
            self._by_id[id].blocks = np.concatenate([self._by_id[id].blocks, fresh[-1]], 1)
        return np.concatenate(fresh, 1)

    def _by_table(self, blocks: Blocks) -> Ints:
        return np.array(blocks, np.int64).reshape(len(self._no_blocks), -1)

    def _seat(self, requests: Sequence[Request], step: Step) -> list[Run]:
        """Give a row to each request that has none."""
        runs = []
        for request in [request for request in requests if request.row < 0]:
            if not self._free_rows:  # A session that waits for more input holds one. It comes anew.
                idle = (x for x in self._by_id.values() if x.row >= 0 and x not in requests)
                self._release_row(min(idle, key=lambda x: self._last_step[x.row]))
            request.row, history = self._free_rows.pop(), step.histories[request.id]
            request.params = self._admit(request.row, request.params, request.prompt_len)
            self._known[request.row] = len(history)
            runs.append(Run(request.row, 0, history))
        return runs

    def _release_row(self, request: Request) -> None:
        if request.row >= 0:
            self._free_rows.append(request.row)
            request.row = -1
