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
    """This is like `Partial`, but its weighted values are not yet divided by the row's sum."""

    row_max: Tensor
    row_sum: Tensor
    values: Tensor


class Attended(NamedTuple):
    output: Tensor  # [tokens, heads, head_size]
    lse: Tensor | None = None  # [tokens, heads], float32: the log-sum-exp, if it was asked for


def merge(first: Partial, second: Partial) -> Partial:
    """Merge two pieces of the same queries' keys, each weighted by its share of the sum."""
    row_max = torch.maximum(first.row_max, second.row_max)
    first_sum = first.row_sum * (first.row_max - row_max).exp()
    second_sum = second.row_sum * (second.row_max - row_max).exp()
    row_sum = first_sum + second_sum
    output = first.output * (first_sum / row_sum) + second.output * (second_sum / row_sum)
    return Partial(row_max, row_sum, output)


def add_piece(sums: Sums, piece: Partial) -> Sums:
    """Do what `merge` does without its divisions, since a decode divides once at the end."""
    old_max = sums.row_max.float()
    row_max = torch.maximum(old_max, piece.row_max)
    rescale = (old_max - row_max).exp()
    piece_sum = piece.row_sum * (piece.row_max - row_max).exp()
    values = sums.values * rescale + piece.output * piece_sum
    return Sums(row_max, sums.row_sum * rescale + piece_sum, values)


def max_by_row(maxima: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    """Return each row's maximum, where `maxima[i]` belongs to row `rows[i]`."""
    row_max = maxima.new_full((num_rows, *maxima.shape[1:]), NO_MAXIMUM)
    return row_max.scatter_reduce_(0, _scatter_index(rows, maxima), maxima, "amax")


def sum_by_row(terms: Tensor, rows: Tensor, num_rows: int, start: float = 0.0) -> Tensor:
    """Return each row's sum, where `terms[i]` belongs to row `rows[i]`.

    It is a scatter, which keeps a NaN in its row. That runs on the vector cores, so keep it small.
    """
    sums = terms.new_full((num_rows, *terms.shape[1:]), start)
    return sums.scatter_add_(0, _scatter_index(rows, terms), terms)


def sdpa_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which an SDPA runs. float16 has no room for a hidden logit."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def additive_mask(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a mask that is true for hidden keys into what an SDPA adds to the logits."""
    return hidden.to(sdpa_dtype(dtype)) * HIDDEN


def one_or_nan(is_one: Tensor, dtype: torch.dtype) -> Tensor:
    """The NaN is made as 0 / 0, since hpu_backend cuts a graph in two at a NaN constant."""
    ones = is_one.to(dtype)
    return ones / ones


def joined(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate as torch.cat does, but without copying a single piece."""
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat(list(pieces), dim)


def _scatter_index(rows: Tensor, source: Tensor) -> Tensor:
    """Broadcast `rows` along the first dimension of `source`, as a scatter wants its index."""
    shape = [-1] + [1] * (source.dim() - 1)
    return rows.view(shape).expand(source.shape)
