"""The sizes with the least padding that a number of graphs allows.

Tokens are cut into bands, and each band has its own ladder of block counts. Dynamic programming
finds the best bands and ladders among a grid of candidates.
"""

from collections.abc import Callable

import numpy as np

from hpu_attn.planning.batch import Ints


def candidates(top: int, even_steps: int) -> Ints:
    """Evenly spaced sizes up to `top`, and powers of two below the first of them."""
    step = 1 << max(0, (top // even_steps).bit_length() - 1)
    return np.unique([*(1 << np.arange(step.bit_length())), *range(step, top, step), top])


def least_padding(
    tokens: Ints,
    blocks: Ints,
    likelihood: np.ndarray,
    work: Callable[[Ints, Ints], np.ndarray],
    budget: int,
) -> list[tuple[int, int]]:
    """At most `budget` (tokens, blocks) pairs that cover each candidate of nonzero likelihood.

    `likelihood[i, j]` is that of a step which rounds up to `tokens[i]` and `blocks[j]`.
    """
    cost = work(tokens[:, None], blocks)
    weight = likelihood / cost  # Padding counts as a share of the step's own time.
    budget = min(budget, int(np.count_nonzero(weight)))
    # best[i, n]: the least cost of the first i token sizes with n graphs.
    best = np.full((len(tokens) + 1, budget + 1), np.inf)
    best[0] = 0
    last_band = np.zeros((*best.shape, 2), int)  # its start, and its number of rungs
    for stop in range(1, len(tokens) + 1):
        for start in range(stop):
            costs, _ = _ladders(weight[start:stop].sum(0), cost[stop - 1], budget)
            for rungs, band_cost in enumerate(costs, 1):
                offer = best[start, :-rungs] + band_cost
                better = rungs + (offer < best[stop, rungs:]).nonzero()[0]
                best[stop, better], last_band[stop, better] = offer[better - rungs], (start, rungs)
    sizes, stop = [], len(tokens)
    while stop:
        start, rungs = last_band[stop, budget]
        _, ladder = _ladders(weight[start:stop].sum(0), cost[stop - 1], rungs)
        sizes += [(int(tokens[stop - 1]), int(blocks[rung])) for rung in ladder]
        stop, budget = start, budget - rungs
    return sizes


def _ladders(weight: np.ndarray, cost: np.ndarray, most: int) -> tuple[list[float], list[int]]:
    """The least cost with 1, 2, ... rungs, and the rungs of the longest such ladder."""
    used = weight.nonzero()[0]
    below, cost = weight[used].cumsum(), cost[used]
    # added[a, b]: the cost of a rung at b for the sizes above a rung at a.
    added = np.where(below > below[:, None], (below - below[:, None]) * cost, np.inf)
    totals, previous = [below * cost], []
    for _ in range(min(most, len(used)) - 1):
        offers = totals[-1][:, None] + added
        previous.append(offers.argmin(0))
        totals.append(offers.min(0))
    rungs = [len(used) - 1]
    for choice in reversed(previous):
        rungs.append(choice[rungs[-1]])
    return [total[-1] for total in totals], used[rungs].tolist()
