"""The steps that a scheduler like vLLM's makes of traffic that a user describes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.fitting.samples import MOST_SAMPLES, Sample, Traffic, thinned
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Ints, ceil_div
from hpu_attn.config.errors import InputError

_RUNS, _REQUESTS, _MOST_STEPS = 8, 1000, 30_000  # The last two are for each run.


class Range(NamedTuple):
    """Every number from `low` to `high` is equally likely."""

    low: int
    high: int

    def drawn(self, random: np.random.Generator, count: int) -> Ints:
        return random.integers(self.low, self.high + 1, count)


@dataclass(frozen=True)
class Description:
    concurrency: Range
    prompt_len: Range  # after the prefix
    output_len: Range
    prefix_len: Range = Range(0, 0)  # noqa: RUF009
    prefixes: int = 1

    def traffic(self, limits: Limits, seed: int = 0) -> Traffic:
        longest = self.prefix_len.high + self.prompt_len.high
        if longest >= limits.longest_sequence:
            raise InputError(
                f"A prompt of {longest} tokens, prefix included, leaves no room for output in "
                f"sequences of {limits.longest_sequence}. Raise --max-model-len or --num-blocks."
            )
        # A few prefixes would otherwise stand for their whole range of lengths.
        runs = _RUNS if self.prefix_len.low < self.prefix_len.high else 1
        random = np.random.default_rng(seed)
        schedulers = (_Scheduler(self, limits, random) for _ in range(runs))
        phases: tuple[list[Sample], list[Sample]] = [], []
        for scheduler in schedulers:
            steps = zip(*islice(scheduler.steps(), _MOST_STEPS), strict=True)
            for kept, samples in zip(phases, steps, strict=True):
                few = thinned([x for x in samples if x], MOST_SAMPLES // runs)
                kept += [x._replace(weight=weight) for weight, x in few]
        return Traffic(*phases).within(limits)


class _Scheduler:
    """First come, first served, with chunked prompts. A prefix stays cached once it is computed.

    A request that ends is replaced at once, while the concurrency falls from its highest to its
    lowest. It waits until the cache has room for all its tokens, so none is preempted.
    """

    def __init__(
        self, description: Description, limits: Limits, random: np.random.Generator
    ) -> None:
        self._limits, self._random, size = limits, random, limits.block_size
        low, high = (min(x, limits.max_num_seqs) for x in description.concurrency)
        chunks = ceil_div(description.prompt_len.high, limits.max_num_batched_tokens)
        count = max(4 * high, min(_REQUESTS, _MOST_STEPS // (chunks + 16)))
        self._concurrency = np.linspace(high + 0.999, low, count).astype(np.int64)
        self._longest_leap = ceil_div(description.output_len.high, 8)
        # The rest has a number for each request.
        ids = random.integers(description.prefixes, size=count)
        self._prefix = np.unique(ids, return_inverse=True)[1]
        prefix_lens = description.prefix_len.drawn(random, count)[self._prefix]
        self._common = prefix_lens // size * size * limits.shared_blocks
        self._prompt = prefix_lens + description.prompt_len.drawn(random, count)
        lengths = self._prompt + description.output_len.drawn(random, count)
        self._end = lengths.clip(max=limits.longest_sequence) - 1  # The last token is not computed.
        self._computed = np.zeros(count, np.int64)
        self._running, self._admitted = np.zeros(0, np.int64), 0

    def steps(self) -> Iterator[tuple[Sample | None, Sample | None]]:
        """The decodes and the prompts. One step stands for each run of those that only decode."""
        while len(self._running) or self._admitted < len(self._end):
            queries = self._schedule()
            requests, queries = self._running[queries > 0], queries[queries > 0]
            contexts = self._computed[requests]
            decoding, steps = contexts >= self._prompt[requests], 1
            if decoding.all():
                steps = min(int((self._end[requests] - contexts).min()), self._longest_leap)
            self._computed[requests] += queries * steps
            contexts += self._random.integers(steps)
            # Half of the sequences have drafts.
            drafts = self._random.integers(2, size=len(requests)) * decoding
            queries += drafts * (self._limits.tokens_per_decode - 1)
            decode, prompt = (
                self._sample(steps, requests[own], contexts[own], queries[own])
                for own in (decoding, ~decoding)
            )
            yield decode, prompt
            self._running = self._running[(self._computed < self._end)[self._running]]

    def _schedule(self) -> Ints:
        """Admit the requests that there is room for, and give each running one its tokens."""
        budget = self._limits.max_num_batched_tokens
        while True:
            wanted = np.maximum((self._prompt - self._computed)[self._running], 1)
            if wanted.sum() >= budget or not self._admit():
                return np.diff(wanted.cumsum().clip(max=budget), prepend=0)

    def _admit(self) -> bool:
        new, size = self._admitted, self._limits.block_size
        if new == len(self._end) or len(self._running) >= self._concurrency[new]:
            return False
        running = np.append(self._running, new)
        _, firsts = np.unique(self._prefix[running], return_index=True)
        own = ceil_div(self._end[running] - self._common[running], size)
        if own.sum() + self._common[running[firsts]].sum() // size > self._limits.num_blocks:
            return False
        if self._prefix[new] in self._prefix[:new]:
            self._computed[new] = self._common[new]
        self._running, self._admitted = running, new + 1
        return True

    def _sample(self, steps: int, requests: Ints, contexts: Ints, queries: Ints) -> Sample | None:
        if not len(requests):
            return None
        _, firsts, which = np.unique(self._prefix[requests], return_index=True, return_inverse=True)
        follows = firsts[which] < np.arange(len(requests))
        parents, common = firsts[which] * follows, self._common[requests] * follows
        return Sample(steps, contexts, queries, parents, common)
