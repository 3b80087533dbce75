"""What `PagedAttention.plan` gives: a step's parts on the device, and the order of its queries."""

from dataclasses import dataclass, field

import numpy as np
import torch

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.kernels.kernel import Part
from hpu_attn.attention.planning.batch import PaddingIndex, ranges, starts_of
from hpu_attn.attention.planning.planner import StepPlan
from hpu_attn.attention.planning.step_time import blocks_of
from hpu_attn.attention.planning.tables import Tables
from hpu_attn.device.uploads import uploaded


@dataclass(frozen=True, eq=False)
class Plan:
    """What one step reads. It serves every layer that has the same layout and window."""

    path: str  # "gather" or "contiguous"
    reason: str  # one sentence: what decided
    blocks_read: int  # padding included: the sum of the next two
    blocks_sliced: int  # read in place
    blocks_gathered: int  # copied by id, as all shared blocks and all of a prompt's are
    _layout: CacheLayout = field(repr=False)
    _window: int | None = field(repr=False)
    _tokens: int = field(repr=False)
    _parts: tuple[Part, ...] = field(repr=False)
    _spread: PaddingIndex | None = field(repr=False)  # None if the queries just come first
    _has_empty_rows: bool = field(repr=False)  # Their queries come after the parts' tokens there.


def plan_of(step: StepPlan, tables: Tables, layout: CacheLayout, window: int | None) -> Plan:
    device = torch.device(layout.device)
    parts = tuple(Part.on(device, plan.shape, plan.index) for plan in step.parts)
    read = sum(blocks_of(part.shape, layout.block_size) for part in parts)
    sliced = sum(plan.shape.sliced for plan in step.decode)
    tokens, empty = int(tables.query_lens.sum()), not tables.seq_lens.all()
    plain = not (step.prompt or empty) and [part.shape.queries for part in parts] == [1]
    spread = None if plain else uploaded(_spread(step, tables), device)
    facts = step.path, step.reason, read, sliced, read - sliced
    return Plan(*facts, layout, window, tokens, parts, spread, empty)


def _spread(step: StepPlan, tables: Tables) -> PaddingIndex | None:
    counts, has_keys = tables.query_lens, tables.seq_lens > 0
    planned = np.append(ranges(starts_of(counts)[has_keys], counts[has_keys]), -1)
    padded = planned[np.concatenate([[], *(x.token_indices for x in step.parts)]).astype(int)]
    if has_keys.all() and np.array_equal(padded[: counts.sum()], planned[:-1]):
        return None
    reverse = np.full(counts.sum(), len(padded))
    reverse[padded[padded >= 0]] = (padded >= 0).nonzero()[0]
    return PaddingIndex(padded.clip(min=0), reverse)
