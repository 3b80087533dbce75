"""The numbers of rows that the LM head and the sampler are padded to."""

import math
from dataclasses import replace

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.shapes import Buckets
from hpu_attn.engine.programs import geometric_sizes

# A size takes a graph for each variant of the sampler, so a small budget of graphs gets few.
_DECODE_GRAPHS_PER_SIZE = 10
_MOST_SIZES = 8
_WIDEST_GAP = 4  # While the budget allows, no size is more than so many times the one before.
_GAP_FOR_DRAFTS = 8


def row_sizes(buckets: Buckets, limits: Limits) -> list[int]:
    """Give rising sizes, of which the last holds any step."""
    if not limits.even_drafts:
        return _within_budget(len(buckets.decode), limits)
    # Steps without drafts keep the sizes that they would have without a drafter.
    plain_decodes = sum(shape.queries == 1 for shape in buckets.decode)
    sizes = _within_budget(plain_decodes, replace(limits, tokens_per_decode=1))
    return sizes + [size for size in geometric_sizes(limits.decode_tokens, 2) if size > sizes[-1]]


def draft_row_sizes(limits: Limits) -> list[int]:
    """Give those of a drafter's LM head, which has one row for each request."""
    sizes = geometric_sizes(limits.max_num_seqs, _GAP_FOR_DRAFTS)
    return [size for size in sizes if size >= min(4, limits.max_num_seqs)]


def _within_budget(decode_graphs: int, limits: Limits) -> list[int]:
    most_rows = limits.decode_tokens
    sizes = [4]
    for power in range(3, most_rows.bit_length()):
        sizes += [2**power, 3 * 2 ** (power - 1)]
    sizes = [size for size in sizes if size < most_rows] + [most_rows]

    budget = min(decode_graphs // _DECODE_GRAPHS_PER_SIZE, _MOST_SIZES)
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
