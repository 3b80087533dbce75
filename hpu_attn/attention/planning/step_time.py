"""A model of a forward pass's time on a Gaudi, by which buckets are designed and chosen.

Time is counted in tokens: 1 is the arithmetic of one token outside attention. The figures are
estimates for Llama 3 8B in bfloat16, with no overlap of reading and arithmetic. They never decide
what is covered. Every function also takes arrays.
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
_COPY, _SOFTMAX = 2.0, 0.28
_SHARED = 6.5  # The same for a shared block: its copy, the cleaning of its keys, and the read.


class KernelCosts(NamedTuple):
    """What a kernel pays for more than one query to a block. They only choose between plans."""

    query: float  # for each further query of an entry, in sliced blocks
    shared_block: float  # for a shared block, in gathered blocks
    shared_query: float  # for each query of the pass that a shared block meets, in sliced blocks


# From the cost meter at 32/8 heads. Plain operators hold the shared blocks' logits in memory.
FUSED_SDPA = KernelCosts(0.21, 2.0, PAIR / KEY / (1 + _SOFTMAX))
PLAIN_OPERATORS = KernelCosts(0.21, 1.0, 0.12)


def decode_time(tokens: Any, sliced_keys: Any, gathered_keys: Any, queries: Any = 1) -> Any:
    reads = (sliced_keys + gathered_keys) * (1 + _SOFTMAX * queries) + gathered_keys * _COPY
    return WEIGHTS + tokens + KEY * reads


def shared_time(tokens: Any, keys: Any) -> Any:
    """What shared blocks add to a decode."""
    return keys * (KEY * _SHARED + PAIR * tokens)


def prefill_time(tokens: Any, keys: Any, pairs: Any) -> Any:
    return WEIGHTS + tokens + KEY * (1 + _COPY) * keys + PAIR * pairs


def needed_pairs(queries: Any, context: Any) -> Any:
    """How often a query meets a key when `queries` follow `context` cached tokens."""
    return queries * (context + (queries + 1) / 2)


def blocks_of(shape: Shape, block_size: int) -> int:
    """The blocks that this shape reads, padding included."""
    if isinstance(shape, DecodeShape):
        return shape.blocks
    return shape.rows * ceil_div(shape.context + shape.queries, block_size)


def pairs_of(shape: Shape, block_size: int) -> float:
    """How often a query meets a key in this shape, padding included."""
    if isinstance(shape, DecodeShape):  # The merge's product costs as much as rows / 2 more keys.
        own = shape.entries * shape.queries * (block_size + shape.rows / 2)
        return own + shape.tokens * shape.shared * block_size
    own_keys = (shape.queries + (shape.query_tile if shape.context else 0)) / 2
    return shape.tokens * (shape.context + own_keys)


def time_of(shape: Shape, block_size: int) -> float:
    if isinstance(shape, DecodeShape):
        sliced, gathered = shape.sliced * block_size, shape.gathered * block_size
        shared = shared_time(shape.tokens, shape.shared * block_size)
        return float(decode_time(shape.tokens, sliced, gathered, shape.queries) + shared)
    keys = shape.rows * (shape.context + shape.queries)
    return float(prefill_time(shape.tokens, keys, pairs_of(shape, block_size)))
