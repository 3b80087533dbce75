"""The few largest values of each row, without a `topk` over the vocabulary, which a card sorts.

The largest `count` values all lie within the `count` groups whose maxima are largest. So those
groups replace the row, first large groups and then small ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_GROUP_SIZES = (128, 16)


class Largest(NamedTuple):
    """Both are [rows, count], from the largest value down."""

    values: Tensor
    indices: Tensor  # int32. Which of several equal values they name is not defined.


def largest(values: Tensor, count: int, group_sizes: tuple[int, ...] = _GROUP_SIZES) -> Largest:
    """Find the `count` largest of values [rows, width]."""
    if not group_sizes:
        return _top(values, count)
    size = group_sizes[0]
    rows, width = values.shape
    num_groups = width // size
    if num_groups < 2 * count:
        return largest(values, count, group_sizes[1:])

    grouped = values[:, : num_groups * size].reshape(rows, num_groups, size)
    groups = _top(grouped.amax(2), count).indices
    firsts = _arange(0, rows, values)[:, None] * num_groups
    kept = grouped.flatten(0, 1).index_select(0, (firsts + groups).flatten()).view(rows, -1)
    indices = (groups[:, :, None] * size + _arange(0, size, values)).flatten(1)
    if width % size:  # The last columns fill no group, and are always kept.
        kept = torch.cat([kept, values[:, num_groups * size :]], 1)
        last_indices = _arange(num_groups * size, width, values).expand(rows, -1)
        indices = torch.cat([indices, last_indices], 1)
    found = largest(kept, count, group_sizes[1:])
    return Largest(found.values, indices.gather(1, found.indices.long()))


def _top(values: Tensor, count: int) -> Largest:
    top = values.topk(count, 1)
    # The bridge does not say which indices a row of NaN gives.
    return Largest(top.values, top.indices.int().clamp(0, values.shape[1] - 1))


def _arange(start: int, stop: int, beside: Tensor) -> Tensor:
    return torch.arange(start, stop, dtype=torch.int32, device=beside.device)
