"""The sizes of vllm-gaudi's default buckets (091bbadd), to compare ours with.

`scripts/compare_peer.py` holds them against those that a checkout of it makes.
"""

import math

import numpy as np

from hpu_attn.attention.buckets.limits import Limits

_LONG_CONTEXT = 8192


def decode_sizes(limits: Limits, contiguous: bool) -> list[tuple[int, int]]:
    """List its (tokens, blocks), in the order in which it tries them."""
    sequences = limits.max_num_seqs
    per_sequence = math.ceil(limits.max_model_len / limits.block_size)
    most_blocks = min(sequences * per_sequence, limits.num_blocks * (1 if contiguous else 3))
    sizes = set()
    for tokens in [1, *_geometric(2, sequences)]:
        for blocks in [1, *_geometric(sequences, most_blocks)]:
            if contiguous:
                sizes.add((tokens, blocks))
            elif tokens <= blocks:
                sizes.add((tokens, min(blocks, tokens * per_sequence)))
    return sorted(sizes)


def prompt_sizes(limits: Limits) -> list[tuple[int, int]]:
    """List its (queries, blocks of context) of one prompt, in the order in which it tries them."""
    block_size = limits.block_size
    longest = limits.max_model_len
    most_tokens = limits.max_num_batched_tokens
    is_long = longest >= _LONG_CONTEXT
    room_for_queries = most_tokens if is_long else block_size
    most_blocks = max(1, (longest - room_for_queries) // block_size)
    sizes = set()
    for queries in _geometric(block_size, most_tokens, math.ceil(math.log2(most_tokens))):
        if queries > longest:
            continue
        for blocks in [0, *_geometric(1, most_blocks)]:
            if is_long and blocks == most_blocks:
                blocks = (longest - queries) // block_size
            sizes.add((queries, blocks))
    return sorted(sizes)


def merged_sizes(limits: Limits) -> list[int]:
    """List the tokens to which it pads a pass of prompts under VLLM_MERGED_PREFILL."""
    most_tokens = limits.max_num_batched_tokens
    count = math.ceil(math.log2(most_tokens))
    return _geometric(4 * limits.block_size, most_tokens, count, least=limits.block_size)


def _geometric(step: int, top: int, count: int | None = None, least: int = 0) -> list[int]:
    """List `count` sizes from `least`, or else `step`, to `top`, in multiples of `step`."""
    least = least or step
    if count is None:
        count = math.ceil(math.log2(top)) + 1
    if count <= 1:
        return [top]
    sizes = least * np.float_power(top / least, np.arange(count) * (1 / (count - 1)))
    rounded = sorted({math.ceil(size / step) * step for size in sizes})
    rounded[-1] = min(rounded[-1], top)
    return rounded
