"""Softmax in pieces: each piece of the keys has its own maximum and sum, and a merge finishes them.

No query's numbers are ever combined with another's, so a NaN stays where it is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The logit of a hidden key. It is finite, so that a piece with no visible key has no NaN.
HIDDEN = -3e38
# The maximum of a query that sees no key. It lies far above HIDDEN, so that all its weights are 0.
NO_MAXIMUM = -1e38
TINY = 1e-30  # keeps a sum of no weights from dividing 0 by 0


class Partial(NamedTuple):
    """Attention over one piece of the keys. The maximum and the sum are float32."""

    row_max: Tensor  # [..., 1]: the largest logit
    row_sum: Tensor  # [..., 1]: the sum of exp(logit - row_max)
    output: Tensor  # [..., head_size]


class Sums(NamedTuple):
    """As `Partial`, but the weighted values are not yet divided by the row's sum."""

    row_max: Tensor
    row_sum: Tensor
    values: Tensor


class Attended(NamedTuple):
    output: Tensor  # [tokens, heads, head_size]
    lse: Tensor | None = None  # [tokens, heads], float32: the log-sum-exp, if it was asked for


def merge(a: Partial, b: Partial) -> Partial:
    """Two pieces of the same queries' keys, each weighted by its share of the log-sum-exp."""
    row_max, shrink, of_b = _under_one_maximum(a.row_max, b)
    of_a = a.row_sum * shrink
    row_sum = of_a + of_b
    return Partial(row_max, row_sum, a.output * (of_a / row_sum) + b.output * (of_b / row_sum))


def add_piece(sums: Sums, piece: Partial) -> Sums:
    """As `merge`, but without its divisions, since a decode divides once at the end."""
    row_max, shrink, of_piece = _under_one_maximum(sums.row_max.float(), piece)
    values = sums.values * shrink + piece.output * of_piece
    return Sums(row_max, sums.row_sum * shrink + of_piece, values)


def _under_one_maximum(row_max: Tensor, piece: Partial) -> tuple[Tensor, Tensor, Tensor]:
    """The larger maximum, by how much it shrinks sums under `row_max`, and the piece's sum."""
    larger = torch.maximum(row_max, piece.row_max)
    return larger, (row_max - larger).exp(), piece.row_sum * (piece.row_max - larger).exp()


def max_by_row(maxima: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    """Entry i of `maxima` belongs to row `rows[i]`."""
    start = maxima.new_full((num_rows, *maxima.shape[1:]), NO_MAXIMUM)
    return start.scatter_reduce_(0, _spread(rows, maxima), maxima, "amax")


def sum_by_row(terms: Tensor, rows: Tensor, num_rows: int, start: float = 0.0) -> Tensor:
    """A scatter, which keeps a NaN in its row. It runs on the vector cores, so keep it small."""
    sums = terms.new_full((num_rows, *terms.shape[1:]), start)
    return sums.scatter_add_(0, _spread(rows, terms), terms)


def joined(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    """torch.cat, which would copy even a single piece."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)


def _spread(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(-1, *[1] * (like.dim() - 1)).expand(like.shape)
