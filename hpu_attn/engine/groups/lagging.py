"""Takes the requests' lags off what the host has planned for attention. It runs on the device."""

import torch
from torch import Tensor

from hpu_attn.attention.planning.decode import DecodeIndex, SharedIndex
from hpu_attn.attention.planning.prefill import PrefillIndex

_Index = DecodeIndex[Tensor] | PrefillIndex[Tensor]


def slots_without_lags(slots: Tensor, earlier_slots: Tensor, lags: Tensor) -> Tensor:
    """A lag may take a token into the block before, so the host has listed a slot for each."""
    by_lag = torch.cat([slots[:, None], earlier_slots], 1)
    firsts = torch.arange(len(slots), device=slots.device) * by_lag.shape[1]
    return by_lag.flatten().index_select(0, firsts + lags)


def index_without_lags(index: _Index, row_lags: Tensor) -> _Index:
    """A block that a row has not reached after all gets negative offsets, and so is hidden."""
    if isinstance(index, PrefillIndex):  # A prompt never lags.
        return index
    shared = index.shared
    if shared is not None:
        by_row = shared.query_offsets.view(len(row_lags), -1) - row_lags[:, None]
        shared = SharedIndex(shared.blocks, by_row.view(shared.query_offsets.shape))
    offsets = index.query_offsets
    if len(offsets):
        offsets = offsets - row_lags.index_select(0, index.rows)[:, None]
    return index._replace(query_offsets=offsets, shared=shared)
