"""Seeded steps that mix decodes, drafts and chunks, in buckets that are chosen to meet every case.

Each token's hidden state is held against the oracle's.
"""

import random
from collections import Counter
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
import torch

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape
from hpu_attn.engine import runner as runner_module
from hpu_attn.engine.step import NewRequest, Step
from tests.engine.tiny import BLOCK, GREEDY, VOCABULARY, runner_of

LIMITS = Limits(6, 40, 32, 200, BLOCK)
LONGEST_PROMPT = 24
FLAGS = {"VLLM_ENABLE_BUCKETING": "true", "HPU_ATTN_PROFILE": "gaudi3"}
# All that the steps should have had between them.
CASES = {
    "plain decode",
    "tokens as in a prompt's part",
    "whole, with both parts",
    "whole, with an idle part",
    "cut",
    "packed",
    "cut, with a shape twice",
    "drafts beside a prompt",
    "arrived with its prefix",
    "NaN beside other requests",
}


def buckets_for(contiguous):
    def decode(rows, blocks, queries=1, shared=0):
        if contiguous:  # The gathered entries take what lies beyond the slice, or is read twice.
            return DecodeShape(rows, 16, blocks, queries, shared)
        return DecodeShape(rows, 0, blocks, queries, shared)

    def end_to_end(tokens, blocks):
        return DecodeShape(tokens, 0, 0, shared=blocks)

    sliced = [DecodeShape(2, LIMITS.num_blocks, 0, 3)] if contiguous else []
    return Buckets(
        decode=[decode(6, 60)],
        mixed=[
            PassShape.of(PrefillShape(1, 8, 0)),
            PassShape(10, (decode(12, 60, shared=4), end_to_end(8, 10))),
            PassShape(14, (decode(6, 60), PrefillShape(1, 18, 4, packed=True))),
            PassShape(20, (decode(4, 40, queries=3), PrefillShape(2, 12, 16))),
        ],
        cut=[PassShape(20), PassShape(32)],
        decode_parts=[decode(2, 20, queries=3), *sliced],
        prompt_parts=[end_to_end(16, 8), PrefillShape(1, 12, 8, True), PrefillShape(1, 8, 39)],
    )


def mixed_runner(model, flags=(), contiguous=False, tokens_per_decode=3, **options):
    flags = FLAGS | {"VLLM_CONTIGUOUS_PA": str(contiguous)} | dict(flags)
    with patch.object(runner_module, "design_buckets", lambda *_: buckets_for(contiguous)):
        limits = replace(LIMITS, tokens_per_decode=tokens_per_decode)
        return runner_of(model, flags, limits, **options)


@dataclass
class Running:
    tokens: list
    prompt_len: int
    last_length: int
    tables: list
    computed: int = 0
    is_poisoned: bool = False


class MixedSteps:
    """Like vLLM, it frees the blocks that leave a table's window, in silence.

    Args:
        windows: that of each block table.
    """

    def __init__(self, runner, model, windows=(None,), seed=0, has_drafts=True):
        self._runner = runner
        self._model = model
        self._windows = windows
        self._random = random.Random(seed)
        self._has_drafts = has_drafts
        self._running = {}
        self._finished = []
        self._arrivals = 0
        self.cases = Counter()

    def run(self, steps):
        for _ in range(steps):
            self.step()
        nothing = np.zeros(0, np.int64)
        finished = [*self._finished, *self._running]
        self._runner.prepare(Step([], nothing, nothing, finished=finished))

    def step(self):
        step = self._schedule()
        runner = self._runner
        before = runner.report()["counters"]
        with patch.object(runner._steady, "remember", wraps=runner._steady.remember) as remember:
            runner.prepare(step)
            runner.forward()
        planned = remember.call_args.args[1]
        counted = Counter(runner.report()["counters"])
        counted.subtract(before)
        assert counted["forward_passes"] == 1
        assert counted["tokens"] + counted["padding_tokens"] == planned.shape.tokens
        if counted["padding_tokens"] and not planned.shape.is_one_part:
            assert runner.passes.results["hidden_states"][-1].isfinite().all()  # Padding's row.
        self._check_hidden_states(step)
        self._note_cases(step, planned)
        self._receive(step, runner.sample()())

    def _schedule(self):
        step = Step([], [], [], finished=self._finished, preempted=[])
        self._finished = []
        for id in self._running:
            self._add_to(step, id)
        arrivals = self._random.choice([0, 0, 0, 1, 1, 2, 4]) if self._running else 1
        for _ in range(min(arrivals, LIMITS.max_num_seqs - len(self._running))):
            if self._room(step):
                self._admit(step)
        step.num_computed_tokens = np.array(step.num_computed_tokens)
        step.num_scheduled_tokens = np.array(step.num_scheduled_tokens)
        return step

    def _room(self, step):
        return LIMITS.max_num_batched_tokens - sum(step.num_scheduled_tokens)

    def _admit(self, step):
        self._arrivals += 1
        id = str(self._arrivals)
        length = self._random.choice([2, 5, 7, 11, LONGEST_PROMPT])
        tokens = self._random.choices(range(VOCABULARY), k=length)
        request = Running(tokens, length, length + self._random.randint(1, 9), [])
        request.tables = [[] for _ in self._windows]
        if step.new and self._random.random() < 0.6:
            self._share_prefix(request, step)
        elif self._random.random() < 0.2:
            request.tokens[0] = self._model.poison
            request.is_poisoned = True
        self._running[id] = request
        step.new[id] = NewRequest(GREEDY, length)
        step.histories[id] = list(request.tokens)
        self._add_to(step, id)
        step.block_tables[id] = [list(table) for table in request.tables]

    def _share_prefix(self, request, step):
        """It takes the blocks that the request before it writes in this very step."""
        first = self._running[step.request_ids[-1]]
        written = first.computed + step.num_scheduled_tokens[-1]
        blocks = min(written, request.prompt_len - 1) // BLOCK
        if blocks and not first.is_poisoned and not first.computed:
            request.computed = blocks * BLOCK
            request.tokens[: request.computed] = first.tokens[: request.computed]
            request.tables = [table[:blocks] for table in first.tables]
            self.cases["arrived with its prefix"] += 1

    def _add_to(self, step, id):
        request = self._running[id]
        room = self._room(step)
        if room == 0:
            return
        count = min(len(request.tokens) - request.computed, room, self._most_tokens(request))
        may_draft = len(request.tokens) > request.prompt_len and self._has_drafts
        if may_draft and room > 2 and self._random.random() < 0.2:
            likeliest = int(self._model.expected_logprobs(request.tokens)[-1].argmax())
            step.drafts[id] = [likeliest, self._random.randrange(VOCABULARY)]
            count += 2
        added = self._allocate(request, request.computed + count)
        if added[0] and id not in step.new:
            step.added_blocks[id] = added
        step.request_ids.append(id)
        step.num_computed_tokens.append(request.computed)
        step.num_scheduled_tokens.append(count)

    def _allocate(self, request, length):
        for table, window in zip(request.tables, self._windows, strict=True):
            left = max(0, request.computed - window + 1) // BLOCK if window else 0
            table[:left] = [0] * left
        free = sorted({*range(1, LIMITS.num_blocks)} - self._held_blocks())
        self._random.shuffle(free)
        count = max(0, -(-length // BLOCK) - len(request.tables[0]))
        added = [[free.pop() for _ in range(count)] for _ in self._windows]
        request.tables = [old + new for old, new in zip(request.tables, added, strict=True)]
        return added

    def _clean_length(self, request):
        """Another request may hit the whole blocks before a NaN."""
        return request.tokens.index(self._model.poison) // BLOCK * BLOCK

    def _most_tokens(self, request):
        return self._random.choice([3, 99])

    def _held_blocks(self):
        return {block for x in self._running.values() for table in x.tables for block in table}

    def _check_hidden_states(self, step):
        hidden_states = self._runner.passes.results["hidden_states"]
        counts = step.num_scheduled_tokens.tolist()
        by_request = hidden_states[: sum(counts)].split(counts)
        for id, found in zip(step.request_ids, by_request, strict=True):
            request = self._running[id]
            tokens = [*request.tokens, *step.drafts.get(id, [])][: request.computed + len(found)]
            if request.is_poisoned:
                tokens = tokens[: self._clean_length(request)]
            if len(tokens) > request.computed:
                expected = self._model.expected_hidden(tokens)[request.computed :]
                torch.testing.assert_close(found[: len(expected)], expected, atol=2e-3, rtol=0)

    def _note_cases(self, step, planned):
        shape = planned.shape
        requests = [self._running[id] for id in step.request_ids]
        has_prompt = any(x.computed + 1 < x.prompt_len for x in requests)
        if shape.is_cut:
            self.cases["cut"] += 1
            if len({part.shape for part in planned.cut_parts}) < len(planned.cut_parts):
                self.cases["cut, with a shape twice"] += 1
        elif shape.is_one_part:
            self.cases["plain decode" if shape.decode else "tokens as in a prompt's part"] += 1
        elif has_prompt and planned.counts.path:
            self.cases["whole, with both parts"] += 1
        else:
            self.cases["whole, with an idle part"] += 1
        parts = [*shape.parts, *(part.shape for part in planned.cut_parts)]
        is_packed = any(getattr(part, "packed", False) for part in parts)
        if is_packed and sum(x.computed + 1 < x.prompt_len for x in requests) > 1:
            self.cases["packed"] += 1
        if has_prompt and step.drafts:
            self.cases["drafts beside a prompt"] += 1
        if len(requests) > 1 and any(x.is_poisoned for x in requests):
            self.cases["NaN beside other requests"] += 1

    def _receive(self, step, output):
        counts = step.num_scheduled_tokens.tolist()
        for id, count, sampled in zip(step.request_ids, counts, output.tokens, strict=True):
            request = self._running[id]
            request.tokens += sampled
            request.computed = len(request.tokens) - 1 if sampled else request.computed + count
            has_failed = request.is_poisoned and request.computed >= request.prompt_len
            if has_failed or len(request.tokens) >= request.last_length:
                del self._running[id]
                self._finished.append(id)
