"""The plans of a model's further cache groups, which follow from that of its widest window."""

import numpy as np

from hpu_attn.attention.planning.batch import Batch
from hpu_attn.attention.planning.decode import DecodePlan
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.planner import PartPlan
from hpu_attn.attention.planning.prefill import PrefillPlan, PrefillShape
from hpu_attn.attention.planning.step_time import Shape


def plan_for_window(
    plan: PartPlan, first: Batch, batch: Batch, shape: Shape, padded: bool
) -> PartPlan:
    """The rows of `plan`, which is for `first`, over the blocks of `batch` in the `narrowed` shape.

    Unless it is to be `padded`, a decode takes its exact shape instead.
    """
    if isinstance(shape, PrefillShape):
        return PrefillPlan.of(batch, plan.rows, shape)
    assert isinstance(plan, DecodePlan)
    entries = Entries(batch, plan.rows, shape.queries)
    if plan.index.shared and (shape.shared or not padded):
        entries = _sharing_alike(
            entries, plan.index.shared.blocks[: plan.blocks_shared], first, batch
        )
    return entries.plan(shape if padded else entries.exact_shape(False))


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
