"""Plans a cache group with a narrower window, from the plan of the model's widest one."""

import numpy as np

from hpu_attn.attention.planning.batch import Batch, Ints
from hpu_attn.attention.planning.decode import DecodePlan
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.planner import PartPlan
from hpu_attn.attention.planning.prefill import PrefillPlan, PrefillShape
from hpu_attn.attention.planning.shapes import Shape


def plan_for_window(
    plan: PartPlan, first: Batch, batch: Batch, shape: Shape, padded: bool
) -> PartPlan:
    """Plan the same rows of queries as `plan` has, but over the blocks of `batch`.

    Args:
        first: the batch that `plan` was made for, which has the widest window.
        shape: what `GroupTime.narrowed` makes of the plan's shape.
        padded: if it is false, a decode takes its exact shape instead of `shape`.
    """
    if isinstance(shape, PrefillShape):
        assert isinstance(plan, PrefillPlan)
        return PrefillPlan.of(batch, plan.rows, shape, like=plan)
    assert isinstance(plan, DecodePlan)
    entries = Entries(batch, plan.rows, shape.queries)
    may_share = shape.shared > 0 or not padded
    if plan.index.shared is not None and may_share:
        shared_blocks = plan.index.shared.blocks[: plan.blocks_shared]
        entries = _share_alike(entries, batch, first, shared_blocks)
    if not padded:
        shape = entries.exact_shape(contiguous=False)
    return entries.plan(shape)


def _share_alike(entries: Entries, batch: Batch, widest: Batch, shared_blocks: Ints) -> Entries:
    """Share the entries of `batch` at those positions where `widest` has one of `shared_blocks`.

    Rows that share a block in one group have the same tokens up to there. So any one's block serves
    them all in another group, even if the scheduler gave them copies.
    """
    entry_sequences = entries.rows.sequences.repeat(entries.rows.block_counts(batch))
    blocks_in_widest = widest.blocks[widest.table_starts[entry_sequences] + entries.columns]
    still_visible = shared_blocks[np.isin(shared_blocks, blocks_in_widest)]
    number_by_block = np.full(widest.blocks.max() + 1, -1)
    number_by_block[still_visible] = np.arange(len(still_visible))
    return entries.with_shared(number_by_block[blocks_in_widest])
