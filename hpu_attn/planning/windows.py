"""The plans of a model's further cache groups, which follow from that of its widest window.

A further group's shape is a function of the first's, so it takes no graph of its own. It gathers
its blocks: they lie among those of the other groups, so a slice would read those too.
"""

from dataclasses import replace

import numpy as np

from hpu_attn.planning.batch import Batch, ceil_div
from hpu_attn.planning.decode import DecodePlan, DecodeShape
from hpu_attn.planning.entries import Entries
from hpu_attn.planning.planner import PartPlan
from hpu_attn.planning.prefill import PrefillPlan, PrefillShape
from hpu_attn.planning.step_time import Shape, time_of


def narrowed(shape: Shape, window: int | None, block_size: int) -> Shape:
    """What holds the rows of any plan of `shape`, for a window no wider than that plan's."""
    if isinstance(shape, PrefillShape):
        most = ceil_div(window - 1, block_size) * block_size if window else shape.context
        return replace(shape, context=min(shape.context, most))
    gathering = replace(shape, sliced=0, gathered=shape.entries)
    if not window:
        return gathering
    in_windows = shape.rows * (ceil_div(window + shape.queries - 2, block_size) + 1)
    shapes = (
        replace(gathering, gathered=min(shape.entries, in_windows)),
        replace(gathering, gathered=in_windows, shared=0),
    )
    return min(shapes, key=lambda shape: time_of(shape, block_size))


def following(plan: PartPlan, first: Batch, batch: Batch, padded: bool) -> PartPlan:
    """The same rows as in `plan`, which is for `first`, over the blocks of `batch`."""
    shape = narrowed(plan.shape, batch.window, batch.block_size)
    if isinstance(shape, PrefillShape):
        return PrefillPlan.of(batch, plan.rows, shape)
    assert isinstance(plan, DecodePlan)
    entries = Entries(batch, plan.rows, shape.queries)
    if plan.index.shared and (shape.shared or not padded):
        entries = _sharing_alike(
            entries, plan.index.shared.blocks[: plan.blocks_shared], first, batch
        )
    exact: DecodeShape = entries.exact_shape(False)
    return entries.plan(shape if padded else exact)


def _sharing_alike(entries: Entries, shared: np.ndarray, first: Batch, batch: Batch) -> Entries:
    """Rows that share a block in one group have the same tokens up to there.

    So any one's block serves them all in another group, even if the scheduler gave them copies.
    """
    sequences = entries.rows.sequences.repeat(entries.rows.block_counts(batch))
    ids = first.blocks[first.table_starts[sequences] + entries.columns]
    numbers = np.full(first.blocks.max() + 1, -1)
    seen = shared[np.isin(shared, ids)]
    numbers[seen] = np.arange(len(seen))
    return entries.with_shared(numbers[ids])
