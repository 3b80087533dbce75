"""Decides on the device how many of each request's drafts stand.

A draft stands only if the model has sampled that very token, so drafts change no result.
"""

from collections.abc import Callable
from functools import partial
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.planning.batch import Array, Ints, starts_of
from hpu_attn.device.base import Device
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.lags import Lags
from hpu_attn.engine.programs import Graphs
from hpu_attn.engine.requests import ScheduledStep
from hpu_attn.engine.token_table import TokenTable


class _Start(NamedTuple, Generic[Array]):
    """Like those of `_Acceptance`, its fields go by the rows of the token table."""

    lag_rows: Array  # its own row if the host has not heard of its last drafts, and else padding's
    draft_offsets: Array  # [rows, drafts]: where the host expects them in the token table


class _Acceptance(NamedTuple, Generic[Array]):
    sample_indices: Array  # [rows, 1 + drafts]: among the step's sampled tokens
    is_draft: Array  # [rows, drafts]


class Verifier:
    """Call `begin` before a step's pass, and `accept` once its tokens are sampled."""

    def __init__(self, table: TokenTable, most_drafts: int, device: Device, graphs: Graphs) -> None:
        self._table = table
        self._most_drafts = most_drafts
        self._graphs = graphs
        self._download = device.runtime.download
        self.lags = Lags(table, most_drafts)
        # By row, from the last step that had drafts. It is 0 for padding.
        self.rejected = torch.zeros_like(self.lags.by_row)
        # The sampler writes over the drafts in the table, so they are kept here for the comparison.
        self._drafts = table.flat.new_zeros(table.rows + 1, most_drafts)
        self._has_lags = False
        self._starting = Graph("start of a step with drafts", self._start, self._idle_start)

    def begin(self, scheduled: ScheduledStep) -> None:
        had_lags = self._has_lags
        self._has_lags = bool(scheduled.step.unsettled_drafts)
        if not (had_lags or self._has_lags or scheduled.step.drafts):
            return
        inputs = self._idle_start()
        lagging = scheduled.rows[scheduled.most_lags > 0]
        inputs.lag_rows[lagging] = lagging
        has_drafts = scheduled.num_drafts > 0
        rows = scheduled.rows[has_drafts]
        first_drafts = scheduled.step.num_computed_tokens[has_drafts] + 1
        offsets = self._table.offsets(rows, first_drafts)
        inputs.draft_offsets[rows] = offsets[:, None] + np.arange(self._most_drafts)
        self._graphs.run(self._starting, inputs)

    def accept(self, scheduled: ScheduledStep, sampled: Tensor) -> Callable[[], Ints]:
        """The result waits for the device, and gives each request's number of accepted drafts."""
        inputs = self._idle_acceptance()
        has_drafts = scheduled.num_drafts > 0
        rows = scheduled.rows[has_drafts]
        counts = scheduled.num_drafts[has_drafts, None]
        columns = np.arange(1 + self._most_drafts)
        first_samples = starts_of(scheduled.num_samples)[has_drafts, None]
        inputs.sample_indices[rows] = first_samples + np.minimum(columns, counts)
        inputs.is_draft[rows] = columns[:-1] < counts
        self._graphs.run(self._accepting(sampled), inputs)
        download = self._download([self.rejected])
        return lambda: scheduled.num_drafts - download()[0][scheduled.rows]

    def graphs(self, sampled: Tensor) -> list[Graph]:
        return [self._starting, self._accepting(sampled)]

    def warm_up_downloads(self) -> None:
        self._download([self.rejected])()

    def _start(self, inputs: _Start[Tensor]) -> None:
        lags = self.rejected.index_select(0, inputs.lag_rows)
        offsets = inputs.draft_offsets - lags[:, None]
        drafts = self._table.flat.index_select(0, offsets.flatten())
        self._drafts.copy_(drafts.view(offsets.shape))
        self.lags.by_row.copy_(lags)

    def _accepting(self, sampled: Tensor) -> Graph:
        return Graph("acceptance of drafts", partial(self._accept, sampled), self._idle_acceptance)

    def _accept(self, sampled: Tensor, inputs: _Acceptance[Tensor]) -> None:
        indices = inputs.sample_indices
        tokens = sampled.index_select(0, indices.flatten()).view(indices.shape)
        # A draft after which sampling fails ends the step as its sampled token. The failure is left
        # to the next step, since the request may stop first.
        misses = (tokens[:, :-1] != self._drafts) | (tokens[:, 1:] < 0)
        is_rejected = (misses.int().cumsum(1) > 0) & inputs.is_draft
        self.rejected.copy_(is_rejected.int().sum(1))

    def _idle_start(self) -> _Start[np.ndarray]:
        table = self._table
        return _Start(
            lag_rows=np.full(table.rows + 1, table.rows),
            draft_offsets=np.full(self._drafts.shape, table.padding_offset),
        )

    def _idle_acceptance(self) -> _Acceptance[np.ndarray]:
        rows = self._table.rows + 1
        return _Acceptance(
            sample_indices=np.zeros((rows, 1 + self._most_drafts), np.int64),
            is_draft=np.zeros((rows, self._most_drafts), bool),
        )
