"""The sizes of vllm-gaudi's default buckets (091bbadd), to compare ours with.

`scripts/compare_peer.py` holds them against those that a checkout of it makes.
"""

import math

import numpy as np

from hpu_attn.attention.buckets.limits import Limits

_LONG_CONTEXT = 8192


def decode_sizes(limits: Limits, contiguous: bool) -> list[tuple[int, int]]:
    """(tokens, blocks), in the order in which it tries them."""
    seqs, per_sequence = limits.max_num_seqs, math.ceil(limits.max_model_len / limits.block_size)
    most = min(seqs * per_sequence, limits.num_blocks * (1 if contiguous else 3))
    sizes = [(t, b) for t in [1, *_geometric(2, seqs)] for b in [1, *_geometric(seqs, most)]]
    if not contiguous:
        sizes = [(t, min(b, t * per_sequence)) for t, b in sizes if t <= b]
    return sorted(set(sizes))


def prompt_sizes(limits: Limits) -> list[tuple[int, int]]:
    """(queries, blocks of context) of one prompt, in the order in which it tries them."""
    size, longest, most = limits.block_size, limits.max_model_len, limits.max_num_batched_tokens
    is_long = longest >= _LONG_CONTEXT
    top = max(1, (longest - (most if is_long else size)) // size)
    contexts = [0, *_geometric(1, top)]
    queries = _geometric(size, most, math.ceil(math.log2(most)))
    return sorted(
        {
            (q, (longest - q) // size if is_long and c == top else c)
            for q in queries
            for c in contexts
            if q <= longest
        }
    )


def _geometric(step: int, top: int, count: int | None = None) -> list[int]:
    """`count` sizes from `step` to `top`, each rounded up to a multiple of `step`."""
    count = math.ceil(math.log2(top)) + 1 if count is None else count
    sizes = step * np.float_power(top / step, np.arange(count) * (1 / max(count - 1, 1)))
    rounded = sorted({math.ceil(size / step) * step for size in sizes})
    return [*rounded[:-1], min(rounded[-1], top)] if count > 1 else [top]
