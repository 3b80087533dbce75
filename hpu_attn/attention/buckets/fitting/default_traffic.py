"""Seeded traffic at every scale, for a server of which only the limits are known.

Each draw is one kind of load, such as 40 requests at once with prompts of about 700 tokens. It
gives one step's decodes, and the chunks of prompts that might join them.
"""

import math

import numpy as np

from hpu_attn.attention.buckets.fitting.samples import Sample, Traffic
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Ints

# Mean lengths are drawn evenly in their logarithm.
_USUAL_PROMPTS = (64, 8192)
_USUAL_SUFFIXES = (32, 4096)  # what a prompt adds to a common prefix
_LONG_SHARE = 0.08  # of prompts and prefixes, which reach up to the longest sequence instead
_OUTPUTS = (16, 2048)
_USUAL_PREFIXES = (256, 16384)
_PREFIX_SHARE = 0.3  # of the loads
_PREFIX_COUNTS = (1, 1, 1, 2, 4)
_LEAST_WEIGHT = 0.1  # A lone user's rare prompt decides the time to the first token.


def default_traffic(
    limits: Limits, count: int, seed: int = 0, window: int | None = None
) -> Traffic:
    """A sample weighs by its share of its load's steps, and by how busy that load is."""
    random = np.random.default_rng(seed)
    loads = [_Load(limits, random) for _ in range(count)]
    decode = [load.decodes() for load in loads]
    prompt = [load.prompts() for load in loads]
    return Traffic(decode, prompt, beside=decode, window=window).within(limits)


class _Load:
    def __init__(self, limits: Limits, random: np.random.Generator) -> None:
        self._limits = limits
        self._random = random
        longest = limits.longest_sequence
        self._prefix = 0
        if limits.shared_blocks and random.random() < _PREFIX_SHARE:
            self._prefix = self._length(_USUAL_PREFIXES, longest - 1)
        self._prefixes = _PREFIX_COUNTS[random.integers(len(_PREFIX_COUNTS))]
        usual_prompts = _USUAL_SUFFIXES if self._prefix else _USUAL_PROMPTS
        self._prompt = self._length(usual_prompts, longest - self._prefix)
        self._output = self._by_scale(*_OUTPUTS, longest - self._prefix)

        # Half of the loads are drawn evenly up to the most sequences, and half by scale.
        room = limits.num_blocks * limits.block_size - self._prefix * self._prefixes
        each = self._prompt + self._output // 2 + limits.block_size // 2
        most = max(1, min(limits.max_num_seqs, room // each))
        self._requests = self._by_scale(1, most, most)
        if random.random() < 0.5:
            self._requests = int(random.integers(1, most + 1))
        self._room = max(limits.max_num_batched_tokens - self._requests, 1)
        self._arrivals = self._requests / self._output  # in a step
        self._mixed_share = 1 - math.exp(-self._arrivals * max(1, self._prompt / self._room))

    def decodes(self) -> Sample:
        count = self._requests
        contexts = self._prompt_lens(count) + self._random.integers(self._output, size=count)
        most_queries = self._limits.tokens_per_decode
        if self._limits.even_drafts:
            queries = np.full(count, most_queries)
            return self._after_prefixes(1 - self._mixed_share, contexts, queries)
        if self._random.random() < 0.2:  # Not every step has drafts.
            most_queries = 1
        # In some loads all sequences have drafts, and in others few do.
        has_drafts = self._random.random(count) < 2 * self._random.random()
        queries = np.where(has_drafts, most_queries, 1)
        return self._after_prefixes(1 - self._mixed_share, contexts, queries)

    def prompts(self) -> Sample:
        count = 1 + int(self._random.poisson(self._arrivals))
        lengths = self._prompt_lens(count)
        contexts = np.zeros(count, np.int64)
        if self._random.random() < self._arrivals * self._prompt / self._room:
            contexts[0] = self._random.integers(lengths[0])  # The step before was full.
        else:
            contexts[0] = self._random.integers(lengths[0]) // self._room * self._room
        queries = np.diff((lengths - contexts).cumsum().clip(max=self._room), prepend=0)
        return self._after_prefixes(self._mixed_share, contexts[queries > 0], queries[queries > 0])

    def _after_prefixes(self, share: float, contexts: Ints, queries: Ints) -> Sample:
        # A busy server serves more users, but a quiet one must not be left out.
        weight = (share + _LEAST_WEIGHT) * math.sqrt(self._requests)
        if not self._prefix:
            return Sample.unshared(weight, contexts, queries)
        sequences = np.arange(len(queries))
        follows = sequences >= self._prefixes
        parents = sequences % self._prefixes * follows
        return Sample(weight, contexts + self._prefix, queries, parents, follows * self._prefix)

    def _prompt_lens(self, count: int) -> Ints:
        return (self._prompt * self._random.uniform(0.25, 1.75, count)).astype(np.int64) + 1

    def _length(self, usual: tuple[int, int], limit: int) -> int:
        least, most = usual
        if limit > most and self._random.random() < _LONG_SHARE:
            return self._by_scale(most, limit, limit)
        return self._by_scale(least, most, limit)

    def _by_scale(self, least: int, most: int, limit: int) -> int:
        most = max(1, min(most, limit))
        least = max(1, min(least, most // 4))
        return int(least * ((most + 1) / least) ** self._random.random())
