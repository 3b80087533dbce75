"""The steps that a scheduler like vLLM's makes of traffic that a user describes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.fitting.samples import (
    MOST_SAMPLES,
    Sample,
    Step,
    Traffic,
    thinned_steps,
)
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Ints, ceil_div
from hpu_attn.config.errors import InputError

_RUNS = 8
_REQUESTS = 1000  # in each run
_MOST_STEPS = 30_000  # in each run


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
        kept: list[Step] = []
        for _ in range(runs):
            steps = list(islice(_Scheduler(self, limits, random).steps(), _MOST_STEPS))
            kept += thinned_steps(steps, MOST_SAMPLES // runs)
        return Traffic.of_steps(kept).within(limits)


class _Scheduler:
    """First come, first served, with chunked prompts. A prefix stays cached once it is computed.

    A request that ends is replaced at once, while the concurrency falls from its highest to its
    lowest. It waits until the cache has room for all its tokens, so none is preempted.
    """

    def __init__(
        self, description: Description, limits: Limits, random: np.random.Generator
    ) -> None:
        self._limits = limits
        self._random = random
        low = min(description.concurrency.low, limits.max_num_seqs)
        high = min(description.concurrency.high, limits.max_num_seqs)
        chunks = ceil_div(description.prompt_len.high, limits.max_num_batched_tokens)
        count = max(4 * high, min(_REQUESTS, _MOST_STEPS // (chunks + 16)))
        self._longest_leap = ceil_div(description.output_len.high, 8)
        self._running = np.zeros(0, np.int64)
        self._admitted = 0
        # These have a number for each request.
        self._concurrency = np.linspace(high + 0.999, low, count).astype(np.int64)
        prefix_ids = random.integers(description.prefixes, size=count)
        _, self._prefix = np.unique(prefix_ids, return_inverse=True)
        prefix_lens = description.prefix_len.drawn(random, count)[self._prefix]
        self._common = np.zeros(count, np.int64)
        if limits.shared_blocks:
            self._common = prefix_lens // limits.block_size * limits.block_size
        self._prompt = prefix_lens + description.prompt_len.drawn(random, count)
        lengths = self._prompt + description.output_len.drawn(random, count)
        self._end = lengths.clip(max=limits.longest_sequence) - 1  # The last token is not computed.
        self._computed = np.zeros(count, np.int64)

    def steps(self) -> Iterator[Step]:
        """Yield the steps. One stands for several in a row if they only decode."""
        while len(self._running) or self._admitted < len(self._end):
            queries = self._schedule()
            requests = self._running[queries > 0]
            queries = queries[queries > 0]
            contexts = self._computed[requests]
            decoding = contexts >= self._prompt[requests]
            leap = 1
            if decoding.all():
                until_one_ends = int((self._end[requests] - contexts).min())
                leap = min(until_one_ends, self._longest_leap)
            self._computed[requests] += queries * leap
            contexts += self._random.integers(leap)
            has_drafts = self._random.integers(2, size=len(requests)) * decoding  # half of them
            queries += has_drafts * (self._limits.tokens_per_decode - 1)
            yield Step(
                self._sample(leap, requests[decoding], contexts[decoding], queries[decoding]),
                self._sample(leap, requests[~decoding], contexts[~decoding], queries[~decoding]),
            )
            self._running = self._running[(self._computed < self._end)[self._running]]

    def _schedule(self) -> Ints:
        """Admit the requests that there is room for, and give each running one its tokens."""
        budget = self._limits.max_num_batched_tokens
        while True:
            wanted = np.maximum((self._prompt - self._computed)[self._running], 1)
            if wanted.sum() >= budget or not self._admit():
                return np.diff(wanted.cumsum().clip(max=budget), prepend=0)

    def _admit(self) -> bool:
        new = self._admitted
        size = self._limits.block_size
        if new == len(self._end) or len(self._running) >= self._concurrency[new]:
            return False
        running = np.append(self._running, new)
        _, firsts = np.unique(self._prefix[running], return_index=True)
        shared_blocks = self._common[running[firsts]].sum() // size
        suffix_blocks = ceil_div(self._end[running] - self._common[running], size).sum()
        if shared_blocks + suffix_blocks > self._limits.num_blocks:
            return False
        if self._prefix[new] in self._prefix[:new]:
            self._computed[new] = self._common[new]
        self._running = running
        self._admitted += 1
        return True

    def _sample(self, steps: int, requests: Ints, contexts: Ints, queries: Ints) -> Sample:
        if not len(requests):
            return Sample.empty(steps)
        _, firsts, which = np.unique(self._prefix[requests], return_index=True, return_inverse=True)
        follows = firsts[which] < np.arange(len(requests))
        parents = np.where(follows, firsts[which], 0)
        common = np.where(follows, self._common[requests], 0)
        return Sample(steps, contexts, queries, parents, common)
