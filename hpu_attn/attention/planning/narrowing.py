"""The shapes of a model's further cache groups, which follow from that of its widest window.

A further group's shape is a function of the first's, so it takes no graph of its own. With a table
of its own it gathers: its blocks lie among the other groups', so a slice would read those too.
"""

from dataclasses import replace

from hpu_attn.attention.planning.batch import blocks_in_window, ceil_div
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import Shape, time_of

# The window of each cache group after the first, and its share of the layers.
NarrowerGroups = tuple[tuple[int | None, float], ...]


def shape_for_window(
    shape: Shape, window: int | None, block_size: int, same_table: bool = False
) -> Shape:
    """What holds the rows of any plan of `shape`, for a window no wider than that plan's."""
    if isinstance(shape, PrefillShape):
        most = ceil_div(window - 1, block_size) * block_size if window else shape.context
        return replace(shape, context=min(shape.context, most))
    gathering = replace(shape, sliced=0, gathered=shape.entries)
    if not window:
        return gathering
    in_windows = shape.rows * blocks_in_window(window, shape.queries, block_size)
    shapes = (
        *[shape][:same_table],
        replace(gathering, gathered=min(shape.entries, in_windows)),
        replace(gathering, gathered=in_windows, shared=0),
    )
    return min(shapes, key=lambda shape: time_of(shape, block_size))


def by_group(shape: Shape, groups: NarrowerGroups, block_size: int) -> list[tuple[Shape, float]]:
    """Each group's shape and its share of the layers, the first's included."""
    further = [(shape_for_window(shape, window, block_size), share) for window, share in groups]
    return [(shape, 1 - sum(share for _, share in groups)), *further]
