"""Seeded steps of traffic at every scale, for a server of which only the limits are known."""

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Ints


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


def sharing_steps(
    limits: Limits, most_sequences: int, own_tokens: tuple[int, int], count: int = 800
) -> tuple[Ints, Ints, Ints, Ints]:
    """Sequences, the blocks of their prefix, those of all the prefixes, and each one's own tokens.

    A prefix has 512 to 16,384 tokens, and most steps have one.
    """
    random = np.random.default_rng(2)

    def by_scale(least: int, most: int, top: int) -> Ints:
        most = max(1, min(most, top))
        least = max(1, min(least, most // 4))
        return (least * ((most + 1) / least) ** random.random(count)).astype(np.int64)

    sequences = _drawn(random, np.full(count, min(4, most_sequences)), most_sequences)
    size, longest = limits.block_size, limits.longest_sequence
    prefix = by_scale(512 // size, 16384 // size, limits.blocks_per_sequence - 1)
    prefixes = np.minimum(random.choice([1, 1, 1, 2, 4], count), (sequences + 1) // 2)
    return sequences, prefix, prefix * prefixes, by_scale(*own_tokens, longest // 2)


def _drawn(random: np.random.Generator, least: Ints, most: Ints | int) -> Ints:
    """Half are spread evenly over the sizes, and half over their logarithms."""
    share = random.random(len(least))
    even, by_scale = least + share * (most + 1 - least), least * ((most + 1) / least) ** share
    return np.where(random.random(len(least)) < 0.5, even, by_scale).astype(np.int64)
