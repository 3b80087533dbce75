"""Seeded steps of traffic at every scale, for a server of which only the limits are known."""

from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Ints

_SHARING_STEPS = 800


class DecodeSteps(NamedTuple):
    """Each array has a number for each step."""

    tokens: Ints
    blocks: Ints


class PromptStep(NamedTuple):
    """Each array has a number for each of the step's chunks."""

    queries: Ints
    contexts: Ints


class SharingSteps(NamedTuple):
    """Steps whose sequences begin with a common prefix. Each array has a number for each step."""

    sequences: Ints
    prefix_blocks: Ints  # of one prefix
    shared_blocks: Ints  # of all the step's prefixes
    suffix_tokens: Ints  # that each sequence has after its prefix


def decode_steps(limits: Limits, count: int = 4000, seed: int = 0) -> DecodeSteps:
    """Draw each step's tokens and blocks from what the limits allow."""
    random = np.random.default_rng(seed)
    tokens = _draw(random, np.ones(count, np.int64), limits.decode_tokens)
    most_blocks = np.minimum(tokens * limits.blocks_per_sequence, limits.num_blocks)
    blocks = _draw(random, np.minimum(tokens, most_blocks), most_blocks)
    return DecodeSteps(tokens, blocks)


def prompt_steps(limits: Limits, count: int = 120) -> list[PromptStep]:
    """Draw steps of 1 to 16 chunks. Half of the chunks have no context."""
    random = np.random.default_rng(0)
    shortest = min(16, limits.longest_chunk)
    steps = []
    for chunks in random.choice([1, 1, 2, 4, 8, 16], count).clip(max=limits.max_num_seqs):
        longest = max(limits.longest_chunk // chunks, shortest)
        queries = _draw(random, np.full(chunks, shortest), longest)
        queries = queries[queries.cumsum() <= limits.max_num_batched_tokens]
        room = limits.longest_sequence - queries
        contexts = _draw(random, np.minimum(limits.block_size, room) + 1, room + 1) - 1
        has_context = random.integers(0, 2, len(queries))
        steps.append(PromptStep(queries, contexts * has_context))
    return steps


def sharing_steps(
    limits: Limits, most_sequences: int, shortest_suffix: int, longest_suffix: int
) -> SharingSteps:
    """Draw steps whose prefixes have 512 to 16,384 tokens. Most steps have one prefix."""
    random = np.random.default_rng(2)

    def draw_by_scale(least: int, most: int, limit: int) -> Ints:
        most = max(1, min(most, limit))
        least = max(1, min(least, most // 4))
        return (least * ((most + 1) / least) ** random.random(_SHARING_STEPS)).astype(np.int64)

    size = limits.block_size
    sequences = _draw(random, np.full(_SHARING_STEPS, min(4, most_sequences)), most_sequences)
    prefix_blocks = draw_by_scale(512 // size, 16384 // size, limits.blocks_per_sequence - 1)
    prefixes = np.minimum(random.choice([1, 1, 1, 2, 4], _SHARING_STEPS), (sequences + 1) // 2)
    suffix_tokens = draw_by_scale(shortest_suffix, longest_suffix, limits.longest_sequence // 2)
    return SharingSteps(sequences, prefix_blocks, prefix_blocks * prefixes, suffix_tokens)


def _draw(random: np.random.Generator, least: Ints, most: Ints | int) -> Ints:
    """Half of the numbers are uniform between the bounds, and half uniform in their logarithm."""
    share = random.random(len(least))
    uniform = least + share * (most + 1 - least)
    by_scale = least * ((most + 1) / least) ** share
    return np.where(random.random(len(least)) < 0.5, uniform, by_scale).astype(np.int64)
