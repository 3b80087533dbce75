"""The decode buckets of one path.

The planner pads a step to the cheapest bucket that holds it, and splits one that none holds. So a
path covers every step once it has a bucket for the longest single sequence.
"""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.optimiser import UNSERVED, choose, sizes_up_to
from hpu_attn.attention.buckets.traffic import decode_steps
from hpu_attn.attention.planning.batch import Ints, blocks_in_window, ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.step_time import decode_time

Sizes = list[tuple[int, int]]  # (rows, blocks)
_FEW_BLOCKS = 32
# The smallest bucket, which any budget from the third number on keeps for a lone request.
_LONE_TOKENS, _LONE_BLOCKS, _LEAST_BUDGET_FOR_LONE = 4, 16, 8


@dataclass(frozen=True)
class Family:
    """Buckets that slice the same share of their blocks, and gather the rest."""

    sliced_eighths: int
    queries: int = 1  # in each row

    def shape(self, rows: int, blocks: int, shared: int = 0) -> DecodeShape:
        sliced = ceil_div(blocks * self.sliced_eighths, 8)
        return DecodeShape(rows, sliced, blocks - sliced, self.queries, shared)

    def time(self, limits: Limits, rows: Ints, blocks: Ints) -> np.ndarray:
        """The further cache groups gather each row's window, so there a row of padding costs."""
        size, first = limits.block_size, 1 - sum(share for _, share in limits.narrower_groups)
        sliced = first * blocks * self.sliced_eighths / 8
        gathered = first * blocks - sliced
        for window, share in limits.narrower_groups:
            seen = rows * blocks_in_window(window, self.queries, size) if window else blocks
            gathered = gathered + share * np.minimum(seen, blocks)
        tokens = rows * self.queries
        return np.asarray(decode_time(tokens, sliced * size, gathered * size, self.queries))

    def most_blocks(self, limits: Limits, tokens: int) -> int:
        """A slice may have to reach the end of the cache, however few blocks are in use."""
        return limits.num_blocks if self.sliced_eighths >= 7 else limits.decode_blocks(tokens)


GATHER, SLICE = Family(0), Family(8)
# For the contiguous path, where the further readers of a shared block have to gather it.
LIGHT_SHARING, HEAVY_SHARING = Family(7), Family(1)


def fitted(limits: Limits, family: Family, sizes: Sizes) -> list[DecodeShape]:
    """Cut the sizes down to what can occur, and add one for the longest sequence if none is."""
    limits, kept = limits.in_rows(family.queries), []
    for tokens, blocks in sizes:
        tokens = min(tokens, limits.decode_tokens)
        kept.append((tokens, min(max(blocks, 1), family.most_blocks(limits, tokens))))
    needed = family.most_blocks(limits, 1)
    if max(blocks for _, blocks in kept) < needed:
        kept.append((max(kept)[0], needed))
    return [family.shape(*size) for size in kept]


@lru_cache
def cheapest(limits: Limits, family: Family, budget: int) -> list[DecodeShape]:
    """The `budget` buckets that slow steps down least, for traffic at every scale."""
    in_rows = limits.in_rows(family.queries)
    sizes, smallest, likelihood = _grid(in_rows, family.most_blocks(in_rows, in_rows.decode_tokens))
    time = partial(family.time, limits)
    (tokens, blocks), slowdown = sizes, time(*sizes) / time(*smallest)[:, None]
    # Attention's own padding counts a little too, since it is a larger share of some models.
    # It counts more with drafts, each of which adds to the bytes of a block of padding.
    padding = (blocks + _FEW_BLOCKS) / (smallest[1][:, None] + _FEW_BLOCKS)
    mean = (likelihood[:, None] + 0.1 / len(tokens)) * (
        slowdown + 0.1 * family.queries**2 * padding
    )
    worst = np.minimum(slowdown / 1.3, 2) ** 16 * (0.3 / len(tokens))  # however rare the step
    holds = (tokens >= tokens[:, None]) & (blocks >= blocks[:, None])
    losses = np.where(holds, mean + worst, UNSERVED)
    required = {len(tokens) - 1, *([0] if budget >= _LEAST_BUDGET_FOR_LONE else [])}
    chosen = choose(losses, budget, sorted(required))
    return fitted(limits, family, [(int(tokens[i]), int(blocks[i])) for i in chosen])


def doubling(limits: Limits, family: Family, budget: int) -> list[DecodeShape]:
    """A coarse ladder down from the largest step, for sequences of several blocks each."""
    in_rows = limits.in_rows(family.queries)
    sizes = sizes_up_to(family.most_blocks(in_rows, in_rows.decode_tokens), 1)[-budget:].tolist()
    return fitted(limits, family, [(max(_LONE_TOKENS, blocks // 8), blocks) for blocks in sizes])


def _grid(limits: Limits, most_blocks: int) -> tuple[Ints, Ints, np.ndarray]:
    """Candidates as [tokens, blocks], the least step that rounds up to each, and how many do."""
    axes = (
        sizes_up_to(limits.decode_tokens, 4, _LONE_TOKENS),
        sizes_up_to(most_blocks, 8, _LONE_BLOCKS),
    )
    sizes = np.reshape(np.meshgrid(*axes), (2, -1))
    smallest = np.reshape(np.meshgrid(*(np.append(0, axis[:-1]) + 1 for axis in axes)), (2, -1))
    tokens, blocks = decode_steps(limits, 20000, seed=1)
    cells = axes[1].searchsorted(blocks) * len(axes[0]) + axes[0].searchsorted(tokens)
    likelihood = np.bincount(cells, minlength=sizes.shape[1]) / len(cells)
    possible = sizes[1] >= np.minimum(smallest[0], most_blocks)
    return sizes[:, possible], smallest[:, possible], likelihood[possible]
