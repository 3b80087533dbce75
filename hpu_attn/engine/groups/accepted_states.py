"""Advances recurrent states by the drafts that were accepted, once the verifier has judged them."""

from collections.abc import Sequence
from typing import Generic

import numpy as np
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.planning.batch import Array
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.programs import Graphs, padded, padded_size
from hpu_attn.ops.recurrent.kernel import RecurrentKernel
from hpu_attn.ops.recurrent.planning import Runs
from hpu_attn.ops.recurrent.states import StateCache


class _Accepting(NamedTuple, Generic[Array]):
    rows: Array  # of the states
    lengths: Array  # of their runs, drafts included
    rejected_rows: Array  # A run without drafts has the row of padding, which rejects nothing.


class AcceptedStates:
    """`rejected` is the verifier's, and `sizes` are those to which the rows are padded."""

    def __init__(
        self,
        layers: Sequence[tuple[RecurrentKernel, StateCache]],
        rejected: Tensor,
        scratch_row: int,
        sizes: Sequence[int],
    ) -> None:
        self._layers = layers
        self._rejected = rejected
        self._scratch_row = scratch_row
        self._sizes = sizes

    def run(self, runs: Runs, graphs: Graphs) -> None:
        size = padded_size(len(runs.lengths), self._sizes)
        graphs.run(self.graph(size), self._inputs(runs, size))

    def graphs(self) -> list[Graph]:
        return [self.graph(size) for size in reversed(self._sizes)]

    def graph(self, size: int) -> Graph:
        key = f"accepted drafts of {size} states"
        return Graph(key, self._accept, lambda: self._inputs(Runs.none(), size))

    def _inputs(self, runs: Runs, size: int) -> _Accepting[np.ndarray]:
        padding_row = len(self._rejected) - 1
        rejected_rows = np.where(runs.lengths > 1, runs.write_blocks, padding_row)
        return _Accepting(
            rows=padded(runs.write_blocks, size, self._scratch_row),
            lengths=padded(runs.lengths, size, 0),
            rejected_rows=padded(rejected_rows, size, padding_row),
        )

    def _accept(self, inputs: _Accepting[Tensor]) -> None:
        counts = inputs.lengths - self._rejected.index_select(0, inputs.rejected_rows)
        for kernel, cache in self._layers:
            kernel.accept(cache, inputs.rows, counts)
