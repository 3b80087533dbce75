"""Records the steps that vLLM's scheduler makes of a closed loop of requests. No model runs."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch, Ints, ceil_div, starts_of
from hpu_attn.engine.requests import Requests, ScheduledStep, Update
from hpu_attn.engine.step import StepOutput

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

_SETTLING_STEPS = 100  # in which the requests that queued behind the first prompts are served


class Lengths(NamedTuple):
    """A length is drawn uniformly between these bounds."""

    least: int
    most: int


@dataclass(frozen=True)
class ClosedLoop:
    """Each of the `clients` sends its next request as soon as its last one has finished."""

    clients: int
    prompt: Lengths  # after the prefix
    output: Lengths
    prefixes: int = 0  # Each prompt begins with one of so many.
    prefix_tokens: int = 0


class LoopStep(NamedTuple):
    """One decision of the scheduler. All blocks have the scheduler's ids."""

    batch: Batch
    is_sampled: Ints  # for each sequence, 0 within a prompt, and otherwise 1 and its drafts
    blocks_in_use: Ints  # by any running request, each block once
    fresh_blocks: Ints  # those that were just allocated


class LoopSteps(NamedTuple):
    ramp: list[LoopStep]  # These only bring the cache into its steady state.
    steady: list[LoopStep]


# It stands in for the model, and gives the output of a step with tokens.
Answer = Callable[[Update, LoopStep], StepOutput]


def record(
    loop: ClosedLoop, limits: Limits, prefix_caching: bool, num_steps: int, seed: int = 0
) -> LoopSteps:
    """Run the loop until it is steady, and then for `num_steps` more."""
    server = _Server(loop, limits, prefix_caching, seed, one_token_each)
    ramp = []
    while server.first_prompts:
        ramp.append(server.step())
    ramp += [server.step() for _ in range(_SETTLING_STEPS)]
    return LoopSteps(ramp, [server.step() for _ in range(num_steps)])


def serve(loop: ClosedLoop, limits: Limits, answer: Answer) -> Iterator[int]:
    """Run the loop with prefix caching, and yield after each step how many requests have ended."""
    server = _Server(loop, limits, prefix_caching=True, seed=0, answer=answer)
    while True:
        server.step()
        yield server.num_sent - loop.clients


def batch_of(scheduled: ScheduledStep, block_size: int) -> Batch:
    step = scheduled.step
    counts = ceil_div(step.seq_lens, block_size)
    tables = [
        request.block_table[0, :count]
        for request, count in zip(scheduled.requests, counts.tolist(), strict=True)
    ]
    return Batch(
        blocks=np.concatenate(tables),
        table_starts=starts_of(counts),
        seq_lens=step.seq_lens,
        query_lens=step.num_scheduled_tokens,
        block_size=block_size,
        num_drafts=scheduled.num_drafts,
    )


def one_token_each(update: Update, step: LoopStep) -> StepOutput:
    tokens = [[0] * count for count in step.is_sampled.tolist()]
    return StepOutput(update.scheduled.step.request_ids, tokens)


class _Server:
    """It keeps as many steps in flight as vLLM's engine does."""

    def __init__(
        self, loop: ClosedLoop, limits: Limits, prefix_caching: bool, seed: int, answer: Answer
    ) -> None:
        from vllm.utils.hashing import sha256
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash

        from hpu_attn.vllm_plugin.versions.block_manager import scheduler

        init_none_hash(sha256)
        self._hasher = None
        if prefix_caching:
            self._hasher = get_request_block_hasher(limits.block_size, sha256)
        self._scheduler = scheduler(limits, prefix_caching)
        self._requests = Requests(limits.max_num_seqs, limits.block_size, num_tables=1)
        self._in_flight: deque[tuple[SchedulerOutput, ModelRunnerOutput]] = deque()
        self._loop = loop
        self._answer = answer
        self._block_size = limits.block_size
        self._random = random.Random(seed)
        self.num_sent = 0
        self.first_prompts = set()  # the ids of the first requests that have no token yet
        for _ in range(loop.clients):
            request = self._next_request(is_under_way=True)
            self.first_prompts.add(request.request_id)
            self._scheduler.add_request(request)

    def step(self) -> LoopStep:
        """Schedule until there is a step with tokens."""
        while True:
            if step := self._schedule():
                return step

    def _schedule(self) -> LoopStep | None:
        from hpu_attn.vllm_plugin.versions.steps import runner_output, step_of

        scheduler = self._scheduler
        if len(self._in_flight) == scheduler.vllm_config.max_concurrent_batches:
            scheduler.update_from_output(*self._in_flight.popleft())
            for _ in range(self._loop.clients - scheduler.get_num_unfinished_requests()):
                scheduler.add_request(self._next_request(is_under_way=False))

        decision = scheduler.schedule()
        update = self._requests.update(step_of(decision))
        step = self._described(update) if update.scheduled.requests else None
        output = self._answer(update, step) if step else StepOutput([], [])
        self._in_flight.append((decision, runner_output(output, None)))
        if self.first_prompts:
            answered = zip(output.request_ids, output.tokens, strict=True)
            self.first_prompts -= {id for id, tokens in answered if tokens}
        return step

    def _described(self, update: Update) -> LoopStep:
        batch = batch_of(update.scheduled, self._block_size)
        in_use = np.bincount(self._requests.blocks_in_use(table=0, window=None)).nonzero()[0]
        return LoopStep(batch, update.scheduled.num_samples, in_use, update.fresh_blocks[0])

    def _next_request(self, is_under_way: bool) -> "Request":
        """A request that `is_under_way` has a part of its output in its prompt.

        The first requests are such, so that they do not all finish at about the same time.
        """
        from vllm import SamplingParams
        from vllm.v1.request import Request

        loop = self._loop
        prompt_len = self._random.randint(loop.prompt.least, loop.prompt.most)
        output_len = self._random.randint(loop.output.least, loop.output.most)
        if is_under_way:
            generated = self._random.randrange(output_len)
            prompt_len += generated
            output_len -= generated
        prefix = []
        if loop.prefixes:
            prefix = [self._random.randrange(loop.prefixes)] * loop.prefix_tokens
        prompt = prefix + [loop.prefixes + self.num_sent] * prompt_len
        self.num_sent += 1
        params = SamplingParams(max_tokens=output_len, ignore_eos=True)
        return Request(str(self.num_sent), prompt, params, None, block_hasher=self._hasher)
