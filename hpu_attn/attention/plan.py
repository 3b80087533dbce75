"""Uploads a step's plan in the form that `PagedAttention.plan` returns and `run` takes."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.kernels.kernel import Part
from hpu_attn.attention.planning.batch import Batch, Ints, PaddingIndex, ranges
from hpu_attn.attention.planning.planner import StepPlan
from hpu_attn.attention.planning.shapes import blocks_of
from hpu_attn.device.uploads import uploaded


@dataclass(frozen=True, eq=False)
class Plan:
    """What one step reads. It serves every layer that has the same layout and window."""

    path: str  # "gather" or "contiguous"
    reason: str  # one sentence that says what decided the path
    blocks_read: int  # padding included: the sum of the next two
    blocks_sliced: int  # read in place
    blocks_gathered: int  # copied by id, as all shared blocks and all of a prompt's are
    _layout: CacheLayout = field(repr=False)
    _window: int | None = field(repr=False)
    _num_tokens: int = field(repr=False)
    _parts: tuple[Part, ...] = field(repr=False)
    # It is None if the parts hold the queries in their order, with any padding at the end.
    _padding: PaddingIndex[Tensor] | None = field(repr=False)
    # The queries of a sequence without keys all take one more result, after those of the parts.
    _has_empty_sequences: bool = field(repr=False)


def upload_plan(step: StepPlan, batch: Batch, layout: CacheLayout, window: int | None) -> Plan:
    """`batch` has all of the caller's sequences, including those that `step` leaves out."""
    device = torch.device(layout.device)
    parts = tuple(Part.on(device, plan.shape, plan.index) for plan in step.parts)
    blocks_read = sum(blocks_of(part.shape, layout.block_size) for part in parts)
    blocks_sliced = sum(plan.shape.sliced for plan in step.decode)
    has_empty_sequences = not batch.seq_lens.all()

    is_one_plain_decode = not step.prompt and len(parts) == 1 and parts[0].shape.queries == 1
    padding = None
    if has_empty_sequences or not is_one_plain_decode:
        padding = uploaded(_padding_index(step, batch), device)
    return Plan(
        path=step.path,
        reason=step.reason,
        blocks_read=blocks_read,
        blocks_sliced=blocks_sliced,
        blocks_gathered=blocks_read - blocks_sliced,
        _layout=layout,
        _window=window,
        _num_tokens=int(batch.query_lens.sum()),
        _parts=parts,
        _padding=padding,
        _has_empty_sequences=has_empty_sequences,
    )


def _padding_index(step: StepPlan, batch: Batch) -> PaddingIndex[Ints] | None:
    num_tokens = batch.query_lens.sum()
    has_keys = batch.seq_lens > 0
    # The planner numbered only the queries of sequences with keys. These are the caller's indices.
    planned_tokens = ranges(batch.token_starts[has_keys], batch.query_lens[has_keys])
    indices_by_part = [plan.token_indices for plan in step.parts] or [np.zeros(0, np.int64)]
    pad = np.append(planned_tokens, -1)[np.concatenate(indices_by_part)]  # Padding stays -1.
    if has_keys.all() and np.array_equal(pad[:num_tokens], planned_tokens):
        return None

    is_real = pad >= 0
    unpad = np.full(num_tokens, len(pad))
    unpad[pad[is_real]] = is_real.nonzero()[0]
    return PaddingIndex(pad.clip(min=0), unpad)
