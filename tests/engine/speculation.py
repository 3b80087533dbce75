"""Small drafters with their oracles, and a scheduler that plans ahead of drafts as vLLM's does."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.reference import dense_attention
from hpu_attn.cost.model_size import ModelSize
from hpu_attn.engine.drafting.models import PREFIX, DraftHead
from hpu_attn.engine.groups.paged import AttentionLayer
from hpu_attn.engine.sampling import SamplingParams
from hpu_attn.engine.step import NewRequest, Step
from tests.engine.tiny import BLOCK, VOCABULARY, WIDTH, runner_of, weights_of

DRAFTS = 3
LIMITS = Limits(4, 48, 20, 160, BLOCK, tokens_per_decode=1 + DRAFTS, even_drafts=True)
HEAD_LAYER = PREFIX + "layer"
# With so few tokens to choose from, about half of the drafts are right by chance.
ALLOWED = (3, 11)
NARROW = SamplingParams(temperature=0, allowed_token_ids=ALLOWED)
FEW_BUCKETS = {
    "VLLM_ENABLE_BUCKETING": "true",
    "HPU_ATTN_PROFILE": "gaudi3",
    "HPU_ATTN_DECODE_GRAPHS": "6",
    "HPU_ATTN_PROMPT_GRAPHS": "10",
}


class TinyHead(DraftHead):
    dtype = torch.float32

    def __init__(self, device="cpu"):
        generator = torch.Generator().manual_seed(1)

        def weight(*shape):
            return torch.randn(shape, generator=generator).to(device)

        self._device = device
        self._tokens = weight(VOCABULARY + 1, WIDTH)
        self._positions = weight(64, WIDTH)
        self._join = weight(2 * WIDTH, WIDTH) / 4
        self._qkv = weight(3, WIDTH, WIDTH) / 3
        self._head = weight(WIDTH, VOCABULARY)
        self._layer = AttentionLayer(4, 2, WIDTH // 4, scale=0.5)
        self.layers = {"layer": self._layer}
        linears = weights_of([self._join, self._qkv])
        self.size = ModelSize((), layers=1, linears=linears, lm_head=weights_of([self._head]))

    def buffers(self, tokens):
        def buffer():
            return torch.zeros(tokens, WIDTH, device=self._device)

        return {"states": buffer()}, {"hidden_states": buffer(), "states": buffer()}

    def write(self, ids, positions, features):
        _, _, key, value = self._project(ids, positions, features)
        self._layer.store(key, value)
        return features

    def forward(self, ids, positions, received):
        hidden, *qkv = self._project(ids, positions, received["states"])
        hidden = hidden + self._layer.attend(*qkv).flatten(1)
        return {"hidden_states": hidden, "states": hidden / 2}

    def logits(self, hidden_states):
        return hidden_states @ self._head

    def expected_drafts(self, model, tokens, count):
        """By dense attention over the whole sequence, for each draft anew."""
        tokens = list(tokens)
        states = model.expected_hidden(tokens[:-1])
        for _ in range(count):
            positions = torch.arange(len(states))
            hidden, *qkv = self._project(torch.tensor(tokens[1:]), positions, states)
            hidden = hidden + dense_attention(*qkv, scale=0.5).float().flatten(1)
            tokens.append(best_allowed(self.logits(hidden[-1])))
            states = torch.cat([states, hidden[-1:] / 2])
        return tokens[-count:]

    def _project(self, ids, positions, states):
        embedded = self._tokens.index_select(0, ids) + self._positions.index_select(0, positions)
        hidden = torch.cat([embedded, states], 1) @ self._join
        query, key, value = ((hidden @ w).unflatten(1, (4, -1)) for w in self._qkv.unbind())
        return hidden, query, key[:, :2], value[:, :2]


def best_allowed(logits):
    return max(ALLOWED, key=lambda token: float(logits[token]))


def expected_drafts(drafter, model, tokens, count):
    if isinstance(drafter, TinyHead):
        return drafter.expected_drafts(model, tokens, count)
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(best_allowed(drafter.expected_logprobs(tokens)[-1]))
    return tokens[-count:]


def drafting_runner(model, drafter, flags=(), **options):
    return runner_of(model, flags, LIMITS, drafter=drafter, **options)


@dataclass(eq=False)
class Sequence:
    id: str
    prompt: list
    count: int
    params: SamplingParams
    output: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    tables: list = field(default_factory=list)
    computed: int = 0  # as if the drafts in flight were all accepted
    in_flight: int = 0  # tokens that may yet arrive
    num_drafts: int = 0  # for its next step
    started: bool = False

    @property
    def tokens(self):
        return self.prompt + self.output


def random_sequences(seed, params=NARROW, count=10):
    """Many begin alike, and some run to the end of the context."""
    generator = random.Random(seed)
    prefix = generator.choices(range(VOCABULARY), k=14)
    sequences = []
    for i in range(count):
        prompt = prefix[: generator.choice([0, 0, 9, 14])]
        prompt += generator.choices(range(VOCABULARY), k=generator.choice([1, 2, 5, 16]))
        length = generator.choice([1, 6, 14, LIMITS.max_model_len - len(prompt)])
        seeded = params if params.is_greedy else replace(params, seed=i)
        sequences.append(Sequence(f"{seed}-{i}", prompt, length, seeded))
    return sequences


class SpeculativeSteps:
    """It changes the number of drafts, chunks, preempts, skips requests and has prefix hits.

    Args:
        windows: that of each block table. Blocks that leave one are given to others.
        has_checkpoints: then no step with drafts comes near the end of a block.
        counts: the numbers of drafts from which it draws.
    """

    def __init__(
        self,
        runner,
        seed=0,
        windows=(None,),
        has_checkpoints=False,
        has_hits=True,
        counts=(0, 1, 2, 3, 3),
    ):
        self._runner = runner
        self._random = random.Random(seed)
        self._windows = windows
        self._has_checkpoints = has_checkpoints
        self._counts = counts
        self._has_hits = has_hits
        self._running = []
        self._pending = deque()
        self._finished = []
        self._hits = {}
        self._wanted = counts[-1]
        self.proposals = []  # the tokens that each followed, and the drafts
        self.cases = Counter()
        self.expected_cases = {"accepted", "planned beyond a rejection", "preempted"}
        if has_hits:
            self.expected_cases.add("hit")

    def run(self, sequences):
        self._waiting = deque(sequences)
        for _ in range(3000):
            step, scheduled = self._schedule()
            self._runner.prepare(step)
            if step.request_ids:
                self._runner.forward()
                wait = self._runner.sample()
                self._pending.append((step, scheduled, wait, self._runner.head.take_drafts()))
            elif not (self._waiting or self._running or self._pending):
                return sequences
            # Now and then the scheduler hears of a step before it plans the next.
            lag = int(bool(step.request_ids) and self._random.random() < 0.9)
            while len(self._pending) > lag:
                self._receive(*self._pending.popleft())
        raise AssertionError("The requests do not finish.")

    def _schedule(self):
        if self._random.random() < 0.2:
            self._wanted = self._random.choice(self._counts)
        step = Step([], [], [], finished=self._finished, preempted=[], drafts_wanted=self._wanted)
        self._finished = []
        if self._running and self._random.random() < 0.06:
            self._preempt(self._random.choice(self._running), step)
        scheduled = []
        for sequence in self._running:
            if self._random.random() < 0.95 and self._add(sequence, step):
                scheduled.append(sequence)
        has_room = len(self._running) < LIMITS.max_num_seqs and self._room(step)
        if self._waiting and has_room and not self._waiting[0].in_flight:
            scheduled.append(self._admit(self._waiting.popleft(), step))
        step.num_computed_tokens = np.array(step.num_computed_tokens, np.int64)
        step.num_scheduled_tokens = np.array(step.num_scheduled_tokens, np.int64)
        return step, scheduled

    def _room(self, step):
        return LIMITS.max_num_batched_tokens - sum(step.num_scheduled_tokens)

    def _admit(self, sequence, step):
        sequence.tables = [[] for _ in self._windows]
        # A hit needs the token after it too, which a head's last K and V have seen.
        for length in range(BLOCK, len(sequence.tokens) - 1, BLOCK):
            if tables := self._hits.get(tuple(sequence.tokens[: length + 1])):
                sequence.computed = length
                sequence.tables = [list(table) for table in tables]
        self.cases["hit"] += sequence.computed > 0
        self._running.append(sequence)
        self._add(sequence, step)
        step.added_blocks.pop(sequence.id, None)
        step.block_tables[sequence.id] = [list(table) for table in sequence.tables]
        step.histories[sequence.id] = sequence.tokens
        if not sequence.started:
            step.new[sequence.id] = NewRequest(sequence.params, len(sequence.prompt))
        sequence.started = True
        return sequence

    def _add(self, sequence, step):
        start = sequence.computed
        known = len(sequence.tokens) + sequence.in_flight
        num_drafts = sequence.num_drafts
        room = min(self._room(step), LIMITS.max_model_len - 1 - start)
        if known - start > 1:
            room = min(room, self._random.choice([3, 99]))
        if self._has_checkpoints:
            room = min(room, BLOCK - start % BLOCK)
            num_drafts = max(0, min(num_drafts, BLOCK - start % BLOCK - 3))
        count = min(known - start + num_drafts, room)
        if count <= 0:
            return False
        num_drafts = max(0, start + count - known)
        if num_drafts:
            step.drafts[sequence.id] = [-1] * num_drafts
        if sequence.in_flight > 1:
            step.unsettled_drafts[sequence.id] = sequence.in_flight - 1
        self._allocate(sequence, start + count, step)
        step.request_ids.append(sequence.id)
        step.num_computed_tokens.append(start)
        step.num_scheduled_tokens.append(count)
        sequence.computed += count
        if sequence.computed >= known:
            sequence.in_flight += 1 + num_drafts
            sequence.num_drafts = step.drafts_wanted
        return True

    def _allocate(self, sequence, length, step):
        settled = sequence.computed - max(0, sequence.in_flight - 1)
        for table, window in zip(sequence.tables, self._windows, strict=True):
            left = max(0, settled - window + 1) // BLOCK if window else 0
            table[:left] = [0] * left
        if not self._has_checkpoints:
            length = min(length + step.drafts_wanted, LIMITS.max_model_len)
        held = [*(other.tables for other in self._running), *self._hits.values()]
        in_use = {block for tables in held for table in tables for block in table}
        free = sorted({*range(1, LIMITS.num_blocks)} - in_use)
        self._random.shuffle(free)
        count = max(0, -(-length // BLOCK) - len(sequence.tables[0]))
        if count:
            added = [[free.pop() for _ in range(count)] for _ in self._windows]
            sequence.tables = [old + new for old, new in zip(sequence.tables, added, strict=True)]
            step.added_blocks[sequence.id] = added

    def _preempt(self, sequence, step):
        self._running.remove(sequence)
        self._waiting.append(sequence)
        sequence.computed = sequence.num_drafts = 0
        step.preempted.append(sequence.id)
        self.cases["preempted"] += 1

    def _receive(self, step, scheduled, wait, proposals):
        output = wait()
        assert not output.failures
        for sequence, tokens, end in zip(scheduled, output.tokens, step.seq_lens, strict=True):
            if len(sequence.output) >= sequence.count:
                continue
            if sequence in self._running:
                self._keep_hit(sequence, int(end))
            if tokens:
                self._take(sequence, tokens, len(step.drafts.get(sequence.id, ())))
                sequence.logprobs += output.logprobs.get(sequence.id, [])
            if sequence.id in proposals:
                self.proposals.append((sequence.tokens, proposals[sequence.id]))
            if len(sequence.output) >= sequence.count:
                del sequence.output[sequence.count :], sequence.logprobs[sequence.count :]
                self._finished.append(sequence.id)
                (self._running if sequence in self._running else self._waiting).remove(sequence)

    def _take(self, sequence, tokens, num_drafts):
        rejected = 1 + num_drafts - len(tokens)
        sequence.output += tokens
        sequence.in_flight -= 1 + num_drafts
        if sequence in self._running:
            sequence.computed -= rejected
        self.cases["accepted"] += len(tokens) - 1
        self.cases["planned beyond a rejection"] += rejected > 0 and sequence.in_flight > 0

    def _keep_hit(self, sequence, end):
        length = min(end, len(sequence.prompt) - 1, 8) // BLOCK * BLOCK
        tables = [table[: length // BLOCK] for table in sequence.tables]
        if not (self._has_hits and length):
            return
        if self._has_checkpoints and length != end:
            return
        for table, window in zip(tables, self._windows, strict=True):
            if 0 in table[max(0, length - (window or length) + 1) // BLOCK :]:
                return
        self._hits.setdefault(tuple(sequence.prompt[: length + 1]), tables)
        if len(self._hits) > 4:
            del self._hits[next(iter(self._hits))]
