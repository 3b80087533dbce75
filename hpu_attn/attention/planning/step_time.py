"""A model of a forward pass's time on a Gaudi, by which buckets are designed and chosen.

Time is counted in tokens: 1 is the arithmetic of one token outside attention. The figures are
estimates for Llama 3 8B in bfloat16, with no overlap of reading and arithmetic. They never decide
what is covered. A pair is one query meeting one key.
"""

from typing import Any, NamedTuple

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape

Shape = DecodeShape | PrefillShape

# Reading the weights. Published rates make it 176 on Gaudi 2, and 453 on Gaudi 3.
WEIGHTS = 256.0
_PARAMETERS = 7.5e9  # without the embedding
# Reading one token's K and V in every layer: 32 layers, 8 heads of size 128.
KEY = WEIGHTS * (32 * 2 * 8 * 128) / _PARAMETERS
# One query meeting one key in every layer: two products for each of 32 heads.
PAIR = 32 * 2 * 32 * 128 / _PARAMETERS
# From the cost meter, per byte of K and V: a gather's copy, and the softmax of each query.
_COPY = 2.0
_SOFTMAX = 0.28
_SHARED = 6.5  # The same for a shared block: its copy, the cleaning of its keys, and the read.


class KernelCosts(NamedTuple):
    """What a kernel pays for more than one query to a block. They only choose between plans."""

    query: float  # for each query of an entry but the first, in sliced blocks
    shared_block: float  # for a shared block, in gathered blocks
    shared_query: float  # for each query of the pass that a shared block meets, in sliced blocks


# From the cost meter at 32/8 heads. Plain operators hold the shared blocks' logits in memory.
FUSED_SDPA = KernelCosts(query=0.21, shared_block=2.0, shared_query=PAIR / KEY / (1 + _SOFTMAX))
PLAIN_OPERATORS = KernelCosts(query=0.21, shared_block=1.0, shared_query=0.12)

# The next four functions take numbers, or NumPy arrays that broadcast, and return the same.


def decode_time(tokens: Any, sliced_keys: Any, gathered_keys: Any, queries: Any = 1) -> Any:
    """Return the time of a decode whose entries hold so many keys, and `queries` to a row."""
    reads = (sliced_keys + gathered_keys) * (1 + _SOFTMAX * queries) + gathered_keys * _COPY
    return WEIGHTS + tokens + KEY * reads


def shared_time(tokens: Any, keys: Any) -> Any:
    """Return the time that shared blocks of so many keys add to a decode."""
    return keys * (KEY * _SHARED + PAIR * tokens)


def prefill_time(tokens: Any, keys: Any, pairs: Any) -> Any:
    """Return the time of a prefill that gathers so many keys."""
    return WEIGHTS + tokens + KEY * (1 + _COPY) * keys + PAIR * pairs


def needed_pairs(queries: Any, context: Any) -> Any:
    """Count the pairs of causal attention when `queries` follow `context` cached tokens."""
    return queries * (context + (queries + 1) / 2)


def blocks_of(shape: Shape, block_size: int) -> int:
    """Count the blocks that this shape reads, padding included."""
    if isinstance(shape, DecodeShape):
        return shape.blocks
    return shape.rows * ceil_div(shape.context + shape.queries, block_size)


def pairs_of(shape: Shape, block_size: int) -> float:
    """Count the pairs that this shape computes, padding included."""
    if isinstance(shape, DecodeShape):
        # The product that adds up each row's entries costs as much as rows / 2 more keys in each.
        entry_pairs = shape.entries * shape.queries * (block_size + shape.rows / 2)
        shared_pairs = shape.tokens * shape.shared * block_size
        return entry_pairs + shared_pairs
    # Without a context, causal mode skips all above the diagonal. With one, only whole tiles go.
    masked_tile = shape.query_tile if shape.context else 0
    mean_new_keys = (shape.queries + masked_tile) / 2
    return shape.tokens * (shape.context + mean_new_keys)


def time_of(shape: Shape, block_size: int) -> float:
    """Return the time of a forward pass of this shape."""
    if isinstance(shape, DecodeShape):
        sliced_keys = shape.sliced * block_size
        gathered_keys = shape.gathered * block_size
        time = decode_time(shape.tokens, sliced_keys, gathered_keys, shape.queries)
        return float(time + shared_time(shape.tokens, shape.shared * block_size))
    keys = shape.rows * (shape.context + shape.queries)
    return float(prefill_time(shape.tokens, keys, pairs_of(shape, block_size)))
