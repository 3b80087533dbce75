"""The buckets that read shared blocks once.

They need not cover every step, since one that none of them holds takes an ordinary bucket.
"""

from functools import lru_cache

import numpy as np

from hpu_attn.attention.buckets.for_decode import GATHER, Family
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.optimiser import choose, sizes_up_to
from hpu_attn.attention.buckets.traffic import sharing_steps
from hpu_attn.attention.planning.batch import Ints, ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.step_time import WEIGHTS, needed_pairs, prefill_time, shared_time

MOST_PAIRS = 2**25  # of a query and a shared key: their mask is held whole


@lru_cache
def for_decodes(limits: Limits, family: Family, budget: int, scattered: bool) -> list[DecodeShape]:
    """With `scattered`, one slice reaches the end of the cache, since no gather may run instead."""
    limits, size = limits.in_rows(family.queries), limits.block_size
    rows, prefix, shared, own_tokens = sharing_steps(limits, limits.decode_tokens, (64, 2048))
    own = rows * ceil_div(own_tokens, size)
    blocks = own + shared * (family.sliced_eighths > 0)  # A slice spans the shared blocks too.
    steps = np.array([rows, blocks, shared]).clip(max=limits.num_blocks)
    steps[0] = rows

    def time(rows: Ints, blocks: Ints, shared: Ints) -> np.ndarray:
        return family.time(limits, rows, blocks) + shared_time(rows * family.queries, shared * size)

    unshared = Family(0, family.queries).time(limits, rows, own + rows * prefix)
    sizes = _grid(steps, (1, 2, 2), family.queries * size)
    # Attention counts more than its share of this model's time, since that is all there is to gain.
    rest = 0.9 * (WEIGHTS + rows * family.queries)
    chosen = _cheapest(steps, sizes, time(*sizes), time(*steps), unshared, rest, budget - scattered)
    if scattered and chosen:
        chosen.append([max(chosen)[0], limits.num_blocks, max(size[2] for size in chosen)])
    return [family.shape(*size) for size in chosen]


@lru_cache
def for_prompts(limits: Limits, budget: int) -> list[DecodeShape]:
    """They read every block as a shared one, so prompts of any lengths lie end to end."""
    size, most = limits.block_size, min(limits.max_num_seqs, 64, limits.max_num_batched_tokens)
    count, prefix, shared, new = sharing_steps(limits, most, (8, 256))
    new = np.minimum(new, min(limits.max_num_batched_tokens, 2048) // count)
    blocks = np.minimum(shared + count * ceil_div(new, size), limits.num_blocks)
    steps = np.array([count * new, np.zeros_like(new), blocks])

    def time(tokens: Ints, _: Ints, shared: Ints) -> np.ndarray:
        return np.asarray(WEIGHTS + tokens + shared_time(tokens, shared * size))

    apart = count * prefill_time(new, prefix * size + new, needed_pairs(new, prefix * size))
    sizes = _grid(steps, (1, 1, 2), size)
    chosen = _cheapest(steps, sizes, time(*sizes), time(*steps), apart, 0 * apart, budget)
    return [GATHER.shape(*size) for size in chosen]


def _grid(steps: Ints, per_doubling: tuple[int, ...], pairs_each: int) -> Ints:
    """[3, candidates]: rows, blocks and shared blocks."""
    axes = [
        sizes_up_to(int(top), n, 8) if top else [0]
        for top, n in zip(steps.max(1), per_doubling, strict=True)
    ]
    sizes = np.reshape(np.meshgrid(*axes), (3, -1))
    return sizes[:, sizes[0] * sizes[2] * pairs_each <= MOST_PAIRS]


def _cheapest(
    steps: Ints,
    sizes: Ints,
    times: np.ndarray,
    exact: np.ndarray,
    unshared: np.ndarray,
    ignored: np.ndarray,
    budget: int,
) -> list[list[int]]:
    """A step takes the time of its bucket, or `unshared`. `ignored` is left out of every time."""
    if not (len(times) and budget):
        return []
    holds = np.all(sizes[:, None] >= steps[:, :, None], axis=0)
    taken = np.minimum(np.where(holds, times, np.inf), unshared[:, None])
    losses = (taken - ignored[:, None]) / (exact - ignored)[:, None]
    chosen = [i for i in choose(losses, budget) if (taken[:, i] < unshared).any()]
    return sizes[:, chosen].T.tolist()
