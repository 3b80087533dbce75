"""A small model with recurrent layers, and seeded steps with hits, preemptions and aborts."""

import torch

from hpu_attn.engine.groups.recurrent import RecurrentLayer
from hpu_attn.engine.step import NewRequest
from hpu_attn.ops.recurrent.states import StateSize
from tests.engine import mixed_steps
from tests.engine.mixed_steps import LIMITS, MixedSteps, Running, mixed_runner
from tests.engine.tiny import BLOCK, GREEDY, VOCABULARY, WIDTH, TinyModel, runner_of
from tests.ops.recurrences import Layer

SIZE = StateSize(key_heads=1, heads=2, key_size=2, value_size=4, conv_width=4)
ATTENTION = {"attention": (4, 2, None)}
RULES = {"delta": "gated_delta_net", "mamba": "mamba2", "last": "gated_delta_net"}
# The second table has more layers than attention has caches, as a pipeline's stage may.
TABLES = [["last"], ["attention"], ["delta", "mamba"]]
KEPT_HITS = 6
# All that the steps should have had between them, whatever their passes.
CASES = {
    "hit",
    "hit after a preemption",
    "arrived together with one prefix",
    "preempted",
    "aborted",
    "prompt of one token",
    "NaN beside other requests",
    "row of a request with NaN",
}
FORMS = mixed_steps.CASES - {"arrived with its prefix", "drafts beside a prompt"}


class HybridModel(TinyModel):
    """Its recurrent layers follow attention, and each weighs as much as its input."""

    def __init__(self, attention=ATTENTION):
        super().__init__(layers=attention)
        self._oracles = {}
        self._projections = {}
        self._known = {}  # the oracle's results and states, by layer and tokens
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            for name, kind in RULES.items():
                self._oracles[name] = Layer.random(kind, SIZE)
                self.layers[name] = RecurrentLayer(self._oracles[name].rule(), torch.float32)
                gates = SIZE.heads * (1 if kind == "mamba2" else 2)
                self._projections[name] = (
                    torch.randn(WIDTH, SIZE.channels) / 2,
                    torch.randn(WIDTH, gates) / 2,
                    torch.randn(SIZE.heads * SIZE.value_size, WIDTH) / 8,
                )

    def forward(self, ids, positions, received):
        def run(name, inputs, gates):
            return self.layers[name].run(inputs, gates)

        hidden = super().forward(ids, positions, received)["hidden_states"]
        return {"hidden_states": self._with_recurrences(hidden, run)}

    def expected_hidden(self, tokens):
        def run(name, inputs, gates):
            return self._token_by_token(name, tuple(tokens), inputs, gates).float()

        return self._with_recurrences(super().expected_hidden(tokens), run)

    def _with_recurrences(self, hidden, run):
        for name, (to_inputs, to_gates, to_hidden) in self._projections.items():
            result = run(name, hidden @ to_inputs, hidden @ to_gates)
            hidden = hidden + (result.flatten(1) @ to_hidden).tanh()
        return hidden

    def _token_by_token(self, name, tokens, inputs, gates):
        """It goes on from the longest prefix that it has seen, which only saves time."""
        done = len(tokens)
        while done and (name, tokens[:done]) not in self._known:
            done -= 1
        results = torch.zeros(0, SIZE.heads, SIZE.value_size)
        states = [torch.zeros(SIZE.conv_shape), torch.zeros(SIZE.recurrent_shape)]
        if done:
            results, states = self._known[name, tokens[:done]]
        if done < len(tokens):
            more, *states = self._oracles[name].token_by_token(inputs[done:], gates[done:], *states)
            results = torch.cat([results, more])
            self._known[name, tokens] = (results, states)
        return results


def tables_of(model):
    return [[name for name in table if name in model.layers] for table in TABLES]


def hybrid_runner(model, flags=(), contiguous=False, is_bucketed=True, prefix_caching=True, **more):
    tables = tables_of(model) if prefix_caching else ()
    if is_bucketed:
        return mixed_runner(model, flags, contiguous, tokens_per_decode=1, tables=tables, **more)
    flags = dict(flags) | {"VLLM_CONTIGUOUS_PA": str(contiguous)}
    return runner_of(model, flags, LIMITS, tables=tables, **more)


class HybridSteps(MixedSteps):
    """Like vLLM, it lets a request start only where an earlier step has ended a block."""

    def __init__(self, runner, model, seed=0, prefix_caching=True):
        windows = [2, None, 2] if prefix_caching else [None]
        super().__init__(runner, model, windows, seed, has_drafts=False)
        self._prefix_caching = prefix_caching
        self._hits = {}  # the block tables of some prefixes
        self._preempted = {}
        self._poisoned_rows = set()

    def _schedule(self):
        preempted = []
        if len(self._running) > 1 and self._random.random() < 0.2:
            id = self._random.choice(list(self._running))
            request = self._running.pop(id)
            if self._random.random() < 0.5:
                self._finished.append(id)
                self.cases["aborted"] += 1
            else:
                preempted.append((id, request))
                self.cases["preempted"] += 1
        step = super()._schedule()
        step.preempted = [id for id, _ in preempted]
        self._preempted.update(preempted)
        return step

    def _admit(self, step):
        if self._preempted:
            id, request = self._preempted.popitem()
        else:
            self._arrivals += 1
            id = str(self._arrivals)
            request = self._new_request(step)
            step.new[id] = NewRequest(GREEDY, request.prompt_len)
        self._take_longest_hit(request)
        if request.computed:
            self.cases["hit" if id in step.new else "hit after a preemption"] += 1
        self._running[id] = request
        step.histories[id] = list(request.tokens)
        self._add_to(step, id)
        step.added_blocks.pop(id, None)
        step.block_tables[id] = [list(table) for table in request.tables]

    def _new_request(self, step):
        if self._arrivals == 1:  # It runs alone, so its tokens lie as in a prompt's part.
            return Running(self._random.choices(range(VOCABULARY), k=7), 7, 12, [])
        prefix = []
        if step.new and self._random.random() < 0.4:
            prefix = step.histories[list(step.new)[-1]][: 2 * BLOCK]
            self.cases["arrived together with one prefix"] += 1
        elif self._hits and self._random.random() < 0.4:
            prefix = list(self._random.choice(list(self._hits)))[: 4 * BLOCK]
        elif self._random.random() < 0.25:
            prefix = self._random.choices(range(VOCABULARY), k=self._random.choice([0, 5, 9]))
            prefix.append(self._model.poison)
        length = self._random.choice([1, 2, 5, 7, 8, 11, 24 - len(prefix)])
        tokens = prefix + self._random.choices(range(VOCABULARY), k=length)
        if len(tokens) == 1:
            self.cases["prompt of one token"] += 1
        last_length = len(tokens) + self._random.randint(1, 9)
        is_poisoned = self._model.poison in tokens
        return Running(tokens, len(tokens), last_length, [], is_poisoned=is_poisoned)

    def _take_longest_hit(self, request):
        request.computed = 0
        request.tables = [[] for _ in self._windows]
        for length in range(BLOCK, len(request.tokens), BLOCK):
            if tables := self._hits.get(tuple(request.tokens[:length])):
                request.computed = length
                request.tables = [list(table) for table in tables]

    def _clean_length(self, request):
        return super()._clean_length(request) if self._prefix_caching else 0

    def _most_tokens(self, request):
        """A chunk that begins within a block ends with it."""
        most = super()._most_tokens(request) if self._arrivals > 1 else request.prompt_len
        if self._prefix_caching and request.computed % BLOCK:
            return min(most, -request.computed % BLOCK)
        return most

    def _held_blocks(self):
        cached = {block for tables in self._hits.values() for table in tables for block in table}
        return super()._held_blocks() | cached

    def _receive(self, step, output):
        for id, seq_len in zip(step.request_ids, step.seq_lens.tolist(), strict=True):
            request = self._running[id]
            row = self._runner._requests._by_id[id].row
            if request.is_poisoned:
                self._poisoned_rows.add(row)
            elif row in self._poisoned_rows:
                self.cases["row of a request with NaN"] += 1
            if self._prefix_caching and seq_len % BLOCK == 0:
                self._keep_hit(request, seq_len)
        super()._receive(step, output)

    def _keep_hit(self, request, length):
        """Of a table of states, a hit has only the last block."""
        tables = []
        for table, window in zip(request.tables, self._windows, strict=True):
            tables.append([0] * (len(table) - 1) + table[-1:] if window else list(table))
        self._hits[tuple(request.tokens[:length])] = tables
        if len(self._hits) > KEPT_HITS:
            del self._hits[next(iter(self._hits))]
