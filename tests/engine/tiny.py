"""A small model and a small scheduler, so that the engine runs without vLLM."""

import random
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.reference import dense_attention
from hpu_attn.config.settings import Settings
from hpu_attn.cost.model_size import ModelSize, Weights
from hpu_attn.device.registry import device_for
from hpu_attn.engine.groups.paged import AttentionLayer
from hpu_attn.engine.options import Options
from hpu_attn.engine.runner import Runner
from hpu_attn.engine.sampling import SamplerConfig, SamplingParams
from hpu_attn.engine.step import NewRequest, Step

VOCABULARY, WIDTH, BLOCK = 40, 16, 4
LIMITS = Limits(4, 48, 12, 20, BLOCK)
GREEDY = SamplingParams(temperature=0)
# Heads, KV heads and window. The layers differ in all three, and so in their cache's spec.
LAYERS = {"wide": (4, 2, None), "windowed": (2, 1, 5)}
# Layers of one shape, which can have a block table each and share their caches.
MIXED_LAYERS = {"a": (4, 2, 5), "b": (4, 2, None), "c": (4, 2, 5), "d": (4, 2, 9)}
CHUNKED = {"chunked"}  # The window of a layer of this name is the size of its chunks.
FULL_LAYERS = {"wide": (4, 2, None), "narrow": (2, 1, None)}


def weights_of(tensors):
    return Weights(sum(x.numel() for x in tensors), sum(x.nbytes for x in tensors))


class TinyModel:
    dtype, adapters, images = torch.float32, None, None
    pooler = None

    def __init__(self, device="cpu", layers=LAYERS, **scoring):
        """`scoring` has further options of attention, for every layer."""
        self._layers = layers
        self._scoring = scoring
        generator, self._device = torch.Generator().manual_seed(0), device

        def weight(*shape):
            return torch.randn(shape, generator=generator).to(device)

        self._tokens, self._positions = weight(VOCABULARY, WIDTH), weight(64, WIDTH)
        # A prompt may hold this token, which the model never gives. Its embedding is NaN.
        self.poison = VOCABULARY
        self._tokens = torch.cat([self._tokens, torch.full((1, WIDTH), torch.nan).to(device)])
        self._weights = {name: weight(3, WIDTH, WIDTH) / 3 for name in layers}
        self._head = weight(WIDTH, VOCABULARY)
        self.size = ModelSize(
            attention=(),
            layers=max(len(layers), 1),
            # A size without any weights would mean attention alone, as in the library.
            linears=weights_of([self._positions, *self._weights.values()]),
            lm_head=weights_of([self._head]),
        )
        self.layers = {
            name: AttentionLayer(
                heads, kv, WIDTH // heads, scale=0.5, sliding_window=window, **scoring
            )
            for name, (heads, kv, window) in layers.items()
        }
        for name in CHUNKED & {*layers}:
            self.layers[name].chunk_size = layers[name][2]

    def buffers(self, tokens):
        return {}, {"hidden_states": torch.zeros(tokens, WIDTH, device=self._device)}

    def forward(self, ids, positions, received):
        def attend(name, *qkv):
            return self.layers[name].attend(*qkv)

        return {"hidden_states": self._hidden(ids, positions, attend)}

    def logits(self, hidden_states):
        return hidden_states @ self._head

    def expected_logprobs(self, tokens):
        """[len(tokens), vocabulary], by dense attention in float64."""
        return self.logits(self.expected_hidden(tokens)).log_softmax(-1)

    def expected_hidden(self, tokens):
        def attend(name, *qkv):
            reach = {"chunk_size" if name in CHUNKED else "sliding_window": self._layers[name][2]}
            return dense_attention(*qkv, scale=0.5, **reach, **self._scoring).float()

        return self._hidden(torch.tensor(tokens), torch.arange(len(tokens)), attend)

    def _hidden(self, ids, positions, attend):
        x = self._tokens.index_select(0, ids) + self._positions.index_select(0, positions)
        for name, (heads, kv_heads, _) in self._layers.items():
            q, k, v = ((x @ w).unflatten(1, (heads, -1)) for w in self._weights[name].unbind())
            x = x + attend(name, q, k[:, :kv_heads], v[:, :kv_heads]).flatten(1)
        return x / 4


def new_runner(flags=(), limits=LIMITS, device="cpu", layers=LAYERS, **options):
    model = TinyModel(device_for(device).torch_device, layers)
    return runner_of(model, flags, limits, device, **options), model


def runner_of(
    model, flags=(), limits=LIMITS, device="cpu", max_logprobs=20, max_capture_size=None, **options
):
    chosen = Options.of(device_for(device), Settings.from_env(dict(flags)), torch.float32)
    chosen = replace(chosen, max_capture_size=max_capture_size)
    sampling = SamplerConfig(VOCABULARY, limits.max_num_seqs, max_logprobs=max_logprobs)
    runner = Runner(model, chosen, limits, sampling, **options)
    runner.warm_up(2**40)
    return runner


@dataclass(eq=False)
class Request:
    id: str
    prompt: list
    count: int
    params: SamplingParams = GREEDY
    output: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: object = None
    blocks: list = field(default_factory=list)
    drafts: list = field(default_factory=list)
    computed: int = 0
    in_flight: int = 0  # tokens that were sampled and have not arrived
    started: bool = False


class Scheduler:
    """It chunks, preempts and aborts at random. With `lag` it sees each output a step late."""

    def __init__(self, runner, lag=0, seed=0, drafts=0, upsets=0.1):
        self._runner, self._lag, self._drafts, self._upsets = runner, lag, drafts, upsets
        self._random = random.Random(seed)
        self._free = self._random.sample(range(LIMITS.num_blocks), LIMITS.num_blocks)
        self._running, self._pending, self._finished = [], deque(), []
        self.preemptions = self.accepted_drafts = 0

    def run(self, requests, aborted=()):
        self._waiting, self._aborted = deque(requests), set(aborted)
        for _ in range(2000):
            if not (self._waiting or self._running or self._pending):
                self._runner.prepare(self._schedule()[0])
                return
            step, scheduled = self._schedule()
            self._runner.prepare(step)
            if step.request_ids:
                self._runner.forward()
                self._pending.append((self._runner.sample(), scheduled))
            if self._pending and (len(self._pending) > self._lag or not step.request_ids):
                self._receive(*self._pending.popleft())
        raise AssertionError("The requests do not finish.")

    def _schedule(self):
        step = Step([], [], [], finished=self._finished, preempted=[], drafts_wanted=self._drafts)
        self._finished, scheduled, budget = [], [], LIMITS.max_num_batched_tokens
        if self._running and self._random.random() < self._upsets:
            self._preempt(self._random.choice(self._running), step)
        seats = LIMITS.max_num_seqs - len(self._running)
        arriving = [x for x in list(self._waiting)[:seats] if not (x.in_flight or step.preempted)]
        for request in self._running + arriving:
            known = len(request.prompt) + len(request.output) + request.in_flight
            drafts = request.drafts[: budget - 1] if known - request.computed == 1 else []
            count = min(known - request.computed, budget, self._random.choice([3, 99])) + len(
                drafts
            )
            needed = -(-(request.computed + count) // BLOCK) - len(request.blocks)
            if not budget or len(request.output) + request.in_flight >= request.count:
                continue
            if needed > len(self._free):
                if request in self._running and not scheduled:
                    self._preempt(self._running[-1], step)
                break
            fresh = [self._free.pop() for _ in range(needed)]
            request.blocks += fresh
            if request in arriving:
                self._admit(request, step)
            elif fresh:
                step.added_blocks[request.id] = [fresh]
            if drafts:
                step.drafts[request.id] = drafts
            step.request_ids.append(request.id)
            step.num_computed_tokens.append(request.computed)
            step.num_scheduled_tokens.append(count)
            scheduled.append(request)
            request.computed, budget = request.computed + count - len(drafts), budget - count
            request.in_flight += request.computed == known
        step.num_computed_tokens = np.array(step.num_computed_tokens, np.int64)
        step.num_scheduled_tokens = np.array(step.num_scheduled_tokens, np.int64)
        return step, scheduled

    def _admit(self, request, step):
        self._waiting.remove(request), self._running.append(request)
        step.block_tables[request.id] = [list(request.blocks)]
        step.histories[request.id] = request.prompt + request.output
        if not request.started:
            step.new[request.id] = NewRequest(request.params, len(request.prompt))
        request.started = True

    def _preempt(self, request, step):
        self._release(request)
        if request.id in self._aborted:
            self._finished.append(request.id)
        else:
            self._waiting.appendleft(request)
            self.preemptions += 1
        step.preempted.append(request.id)

    def _release(self, request):
        self._running.remove(request)
        self._free[:0], request.blocks, request.drafts, request.computed = request.blocks, [], [], 0

    def _receive(self, wait, scheduled):
        output = wait()
        drafts = self._runner.head.take_drafts()
        for request, tokens in zip(scheduled, output.tokens, strict=True):
            request.prompt_logprobs = output.prompt_logprobs.get(
                request.id, request.prompt_logprobs
            )
            if not tokens:
                continue
            request.in_flight -= 1
            request.output = (request.output + tokens)[: request.count]
            request.logprobs += output.logprobs.get(request.id, [])
            request.computed += len(tokens) - 1
            self.accepted_drafts += len(tokens) - 1
            request.drafts = drafts.get(request.id, [])
            if len(request.output) == request.count:
                self._finished.append(request.id)
                if request in self._running:
                    self._release(request)
                elif request in self._waiting:
                    self._waiting.remove(request)


def random_requests(seed, params=GREEDY, count=6):
    generator = random.Random(seed)
    return [
        Request(
            f"{seed}-{i}",
            generator.choices(range(VOCABULARY), k=generator.randint(1, 24)),
            generator.randint(1, 16),
            params,
        )
        for i in range(count)
    ]


def assert_greedy(model, request):
    best = model.expected_logprobs(request.prompt + request.output).argmax(-1).tolist()
    assert request.output == best[len(request.prompt) - 1 : -1]
