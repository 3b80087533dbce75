"""Softmax in pieces: each piece of the keys gives a partial result, and a merge finishes them.

All of it is float32, and no query's numbers are ever combined with another's.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# The peak of a piece with no visible key. It is finite so that peak - peak is 0, not NaN.
NO_PEAK = -3e38


class Partial(NamedTuple):
    peak: Tensor  # [n, ..., 1]: the largest logit
    total: Tensor  # [n, ..., 1]: the sum of exp(logit - peak)
    values: Tensor  # [n, ..., head_size]: the values, weighted likewise


def _exp(exponent: Tensor) -> Tensor:
    # On the CPU exp takes a path ten times slower for -inf, which every masked slot is.
    return torch.exp2(exponent * math.log2(math.e))


def attend(logits: Tensor, visible: Tensor, weigh: Callable[[Tensor], Tensor]) -> Partial:
    """One piece. `weigh` multiplies the weights [n, ..., keys] by the values, which are finite."""
    # Select, not add: a stale key may give a NaN logit, and NaN - inf is NaN.
    logits = torch.where(visible, logits, -math.inf)
    peak = logits.amax(-1, keepdim=True).clamp(min=NO_PEAK)
    weights = _exp(logits - peak)
    return Partial(peak, weights.sum(-1, keepdim=True), weigh(weights))


def merge_pair(a: Partial, b: Partial) -> Partial:
    """Two pieces of the same queries' keys."""
    peak = torch.maximum(a.peak, b.peak)
    of_a, of_b = _exp(a.peak - peak), _exp(b.peak - peak)
    return Partial(peak, a.total * of_a + b.total * of_b, a.values * of_a + b.values * of_b)


def _by_row(like: Tensor, rows: Tensor) -> Tensor:
    return rows.view(-1, *[1] * (like.dim() - 1)).expand_as(like)


def sum_by_row(pieces: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    """A scatter, not a one-hot matmul, in which 0 * NaN would reach every row."""
    sums = pieces.new_zeros((num_rows, *pieces.shape[1:]))
    return sums.scatter_add(0, _by_row(pieces, rows), pieces)


def merge_rows(
    pieces: Partial,
    rows: Tensor,
    num_rows: int,
    add_up: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Partial:
    """Merge piece i into query `rows[i]`, for `num_rows` queries.

    `add_up` replaces the scatter of the values. It takes the pieces' values and the rows' totals.
    """
    peak = pieces.peak.new_full((num_rows, *pieces.peak.shape[1:]), NO_PEAK)
    peak = peak.scatter_reduce(0, _by_row(pieces.peak, rows), pieces.peak, "amax")
    share = _exp(pieces.peak - peak.index_select(0, rows))
    total = sum_by_row(pieces.total * share, rows, num_rows)
    values = pieces.values * share
    summed = sum_by_row(values, rows, num_rows) if add_up is None else add_up(values, total)
    return Partial(peak, total, summed)


def finish(merged: Partial, sinks: Tensor | None, value_scale: float = 1.0) -> Tensor:
    """Normalise [n, heads, size] or [n, kv_heads, group, size]. A query that saw nothing gets 0."""
    total = merged.total
    if sinks is not None:
        total = total + _exp(sinks.view(total.shape[1:]) - merged.peak)
    # A real total is at least 1, the peak's own term.
    return merged.values * (value_scale / total.clamp(min=0.5))
