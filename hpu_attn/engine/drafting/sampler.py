"""Samples a draft for each request, and adds it to the token table.

It uses the request's own settings and random numbers. So a drafter that has the model's logits
proposes the very token that the model will sample, at any temperature.
"""

from collections.abc import Callable
from functools import partial
from typing import Generic

import numpy as np
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.planning.batch import Array, Ints
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.heads.lm_head import (
    LmHead,
    SampleInputs,
    SamplingKey,
    idle_sample_inputs,
    sample_inputs,
)
from hpu_attn.engine.lags import Lags
from hpu_attn.engine.programs import Graphs, padded, padded_size
from hpu_attn.engine.sampling import Variant
from hpu_attn.engine.sampling.inputs import without_lags


class _Storing(NamedTuple, Generic[Array]):
    table_offsets: Array
    proposal_offsets: Array


class PlannedSampling(NamedTuple):
    """It serves each of a step's drafts, since only their lags differ."""

    graph: Graph
    inputs: SampleInputs[np.ndarray]
    rows: Ints  # padded
    table_offsets: Ints  # likewise


class DraftSampler:
    """`logits` gives those of the drafter's hidden states in some rows of its buffer."""

    def __init__(
        self,
        logits: Callable[[Tensor], Tensor],
        lm_head: LmHead,
        lags: Lags,
        most_drafts: int,
        sizes: list[int],
        graphs: Graphs,
    ) -> None:
        self._logits = logits
        self._sampler = lm_head.sampler
        self._table = table = lm_head.table
        self._write_rows = lm_head.device.graphs.write_rows
        self._lags = lags
        self._sizes = sizes
        self._graphs = graphs
        self._variants = list(dict.fromkeys(map(_for_drafts, self._sampler.graph_variants)))
        self._tokens = table.flat.new_zeros(table.rows)
        self._most_drafts = most_drafts
        # Each row of the token table has its last drafts here, and the rows lie end to end.
        self.proposals = table.flat.new_zeros((table.rows + 1) * most_drafts)
        self._storing = Graph("storing of drafts", self._store, self._idle_storing)

    def plan(self, step_indices: Ints, rows: Ints, lengths: Ints) -> PlannedSampling:
        """The last draft will follow the first `lengths` of each of `rows`, less their lags."""
        table = self._table
        size = padded_size(len(rows), self._sizes)
        inputs, needed = self._sampler.prepare(rows, lengths, size)
        variant = _for_drafts(needed)
        width = int(lengths.max())
        if self._sizes:
            variant = next(graph for graph in self._variants if graph.covers(variant))
            width = table.width
        return PlannedSampling(
            graph=self._graph(size, variant, width),
            inputs=sample_inputs(step_indices, inputs, variant),
            rows=padded(rows, table.rows, table.rows),
            table_offsets=padded(table.offsets(rows, lengths), table.rows, table.padding_offset),
        )

    def run(self, planned: PlannedSampling, draft: int) -> None:
        """`draft` counts the step's drafts from 0."""
        self._graphs.run(planned.graph, planned.inputs)
        proposal_offsets = planned.rows * self._most_drafts + draft
        self._graphs.run(self._storing, _Storing(planned.table_offsets, proposal_offsets))

    def graphs(self) -> list[Graph]:
        graphs = [self._storing]
        for size in reversed(self._sizes):
            for variant in reversed(self._variants):
                graphs.append(self._graph(size, variant, self._table.width))
        return graphs

    def _graph(self, size: int, variant: Variant, width: int) -> Graph:
        idle_inputs = partial(idle_sample_inputs, self._sampler, size, variant)
        key = f"drafter's {SamplingKey(size, variant)}"
        return Graph(key, partial(self._sample, variant, width), idle_inputs)

    def _sample(self, variant: Variant, width: int, inputs: SampleInputs[Tensor]) -> None:
        logits = self._logits(inputs.step_indices)
        sampling = without_lags(inputs.sampling, self._lags.by_row)
        output = self._sampler.sample(logits, sampling, self._table.by_row[:, :width], variant)
        self._write_rows(self._tokens, output.tokens)

    def _store(self, inputs: _Storing[Tensor]) -> None:
        tokens = self._tokens.clamp(min=0)  # Where sampling has failed, any draft will do.
        offsets = inputs.table_offsets - self._lags.of_tokens(inputs.table_offsets)
        self._table.flat.index_copy_(0, offsets, tokens)
        self.proposals.index_copy_(0, inputs.proposal_offsets, tokens)

    def _idle_storing(self) -> _Storing[np.ndarray]:
        table = self._table
        return _Storing(
            table_offsets=np.full(table.rows, table.padding_offset),
            proposal_offsets=np.full(table.rows, len(self.proposals) - 1),
        )


def _for_drafts(variant: Variant) -> Variant:
    """A draft needs no logprobs, and only the host could tell what its grammar allows."""
    return variant._replace(grammar=False, logprobs=False, all_logprobs=False)
