"""Derives the shape of a cache group with a narrower window from that of the widest one.

Since one shape follows from the other, a narrower group needs no more graphs. If it has a separate
block table, it gathers: its blocks lie among the other groups', so a slice would read those too.
"""

from dataclasses import replace

from hpu_attn.attention.planning.batch import blocks_in_window, ceil_div
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import Shape, time_of

# For each cache group but the widest: its window, and its share of the model's layers.
NarrowerGroups = tuple[tuple[int | None, float], ...]


def shape_for_window(
    shape: Shape, window: int | None, block_size: int, same_table: bool = False
) -> Shape:
    """Return a shape that holds the rows of any plan of `shape`, under a window no wider.

    `same_table` says that the group has the widest group's block table, so it may slice too.
    """
    if isinstance(shape, PrefillShape):
        if not window:
            return shape
        max_context = ceil_div(window - 1, block_size) * block_size
        return replace(shape, context=min(shape.context, max_context))

    all_gathered = replace(shape, sliced=0, gathered=shape.entries)
    if not window:
        return all_gathered
    max_entries = shape.rows * blocks_in_window(window, shape.queries, block_size)
    with_sharing = replace(all_gathered, gathered=min(shape.entries, max_entries))
    without_sharing = replace(all_gathered, gathered=max_entries, shared=0)
    candidates = [with_sharing, without_sharing]
    if same_table:
        candidates.insert(0, shape)
    return min(candidates, key=lambda candidate: time_of(candidate, block_size))


def by_group(shape: Shape, groups: NarrowerGroups, block_size: int) -> list[tuple[Shape, float]]:
    """Return each cache group's shape and share of the layers, beginning with the widest."""
    widest_share = 1 - sum(share for _, share in groups)
    shapes = [(shape, widest_share)]
    for window, share in groups:
        shapes.append((shape_for_window(shape, window, block_size), share))
    return shapes
