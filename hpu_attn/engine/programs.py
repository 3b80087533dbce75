"""What the engine's programs have in common: how they are run, and padding to a few sizes."""

from collections.abc import Sequence

import numpy as np

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.device.graphs.eager import Eager
from hpu_attn.device.graphs.graph_set import GraphSet

# With buckets a program runs on static buffers, and without them in its exact shape.
Graphs = GraphSet | Eager


def geometric_sizes(largest: int, factor: int) -> list[int]:
    """Sizes from 1 up to `largest`, each about `factor` times the one before."""
    return sorted({ceil_div(largest, factor**i) for i in range(largest.bit_length() + 1)})


def padded_size(count: int, sizes: Sequence[int]) -> int:
    """The first of `sizes` that holds `count`. Without one, nothing is padded."""
    for size in sizes:
        if size >= count:
            return size
    return count


def padded(numbers: np.ndarray, size: int, padding: int) -> np.ndarray:
    if len(numbers) == size:
        return numbers
    result = np.full(size, padding, numbers.dtype)
    result[: len(numbers)] = numbers
    return result
