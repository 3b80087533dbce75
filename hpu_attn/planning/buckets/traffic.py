"""Seeded steps of traffic at every scale, for a server of which only the limits are known."""

import numpy as np

from hpu_attn.planning.batch import Ints
from hpu_attn.planning.buckets.limits import Limits


def decode_steps(limits: Limits, count: int = 4000, seed: int = 0) -> tuple[Ints, Ints]:
    """Tokens and blocks, each drawn from what the limits allow."""
    random = np.random.default_rng(seed)
    tokens = _drawn(random, np.ones(count, np.int64), limits.decode_tokens)
    most = np.minimum(tokens * limits.blocks_per_sequence, limits.num_blocks)
    return tokens, _drawn(random, np.minimum(tokens, most), most)


def prompt_steps(limits: Limits, count: int = 120) -> list[tuple[Ints, Ints]]:
    """The queries and contexts of each step's chunks. Half of the chunks have no context."""
    random, steps = np.random.default_rng(0), []
    for chunks in random.choice([1, 1, 2, 4, 8, 16], count).clip(max=limits.max_num_seqs):
        shortest = np.full(chunks, min(16, limits.longest_chunk))
        queries = _drawn(random, shortest, max(limits.longest_chunk // chunks, shortest[0]))
        queries = queries[queries.cumsum() <= limits.max_num_batched_tokens]
        room = limits.longest_sequence - queries
        contexts = _drawn(random, np.minimum(limits.block_size, room) + 1, room + 1) - 1
        steps.append((queries, contexts * random.integers(0, 2, len(queries))))
    return steps


def _drawn(random: np.random.Generator, least: Ints, most: Ints | int) -> Ints:
    """Half are spread evenly over the sizes, and half over their logarithms."""
    share = random.random(len(least))
    even, by_scale = least + share * (most + 1 - least), least * ((most + 1) / least) ** share
    return np.where(random.random(len(least)) < 0.5, even, by_scale).astype(np.int64)
