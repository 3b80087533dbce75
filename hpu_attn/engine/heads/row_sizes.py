"""The numbers of rows that the LM head and the sampler are padded to."""

import math

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.shapes import Buckets

# A size takes a graph for each variant of the sampler, so a small budget of graphs gets few.
_DECODE_GRAPHS_PER_SIZE = 10
_MOST_SIZES = 8
_WIDEST_GAP = 4  # While the budget allows, no size is more than so many times the one before.


def row_sizes(buckets: Buckets, limits: Limits) -> list[int]:
    """Give rising sizes, of which the last holds any step."""
    most_rows = limits.decode_tokens
    sizes = [4]
    for power in range(3, most_rows.bit_length()):
        sizes += [2**power, 3 * 2 ** (power - 1)]
    sizes = [size for size in sizes if size < most_rows] + [most_rows]

    budget = min(len(buckets.decode) // _DECODE_GRAPHS_PER_SIZE, _MOST_SIZES)
    while len(sizes) > max(budget, 1):
        del sizes[_least_missed(sizes)]
    return sizes


def _least_missed(sizes: list[int]) -> int:
    """Find the size without which steps of every scale would get the fewest rows of padding."""

    def loss(index: int) -> tuple[bool, float]:
        smaller = sizes[index - 1] if index else 1
        larger = sizes[index + 1]
        share_of_steps = math.log(sizes[index] / smaller)
        return larger > _WIDEST_GAP * smaller, share_of_steps * (larger - sizes[index])

    return min(range(len(sizes) - 1), key=loss)
