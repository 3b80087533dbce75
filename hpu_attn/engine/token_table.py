"""Every running request's tokens, on the device.

The forward pass reads its ids here and the sampler adds to them, so a step can be launched before
the host has seen the tokens of the step before.
"""

from collections.abc import Sequence
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.planning.batch import Array, Ints, ranges
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.programs import Graphs, padded, padded_size

_WRITE_SIZES = (256, 8192)


class TokenRun(NamedTuple):
    """Consecutive tokens of one request."""

    row: int
    position: int
    tokens: Sequence[int]


class _Write(NamedTuple, Generic[Array]):
    offsets: Array
    tokens: Array


class TokenTable:
    """A row for each request, and a last one for padding. The rows lie end to end in `flat`."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.rows = rows
        self.width = width
        self.padding_offset = rows * width
        self.flat = torch.zeros((rows + 1) * width, dtype=torch.int32, device=device)

    @property
    def by_row(self) -> Tensor:
        return self.flat.view(-1, self.width)

    def offsets(self, rows: Ints | int, positions: Ints) -> Ints:
        """Where `flat` holds the tokens at these positions of these rows."""
        return rows * self.width + positions

    def write(self, runs: Sequence[TokenRun], graphs: Graphs) -> None:
        """Store tokens that the host knows: prompts, drafts, and those of other stages."""
        starts = np.array([run.row * self.width + run.position for run in runs])
        offsets = ranges(starts, np.array([len(run.tokens) for run in runs]))
        tokens = np.concatenate([np.asarray(run.tokens, np.int32) for run in runs])
        tokens = tokens.clip(min=0)  # A last draft of -1 stands for no token, so any will do.
        largest = _WRITE_SIZES[-1]
        for start in range(0, len(offsets), largest):
            piece = slice(start, start + largest)
            size = padded_size(len(offsets[piece]), _WRITE_SIZES)
            graphs.run(self._graph(size), self._inputs(offsets[piece], tokens[piece], size))

    def graphs(self) -> list[Graph]:
        return [self._graph(size) for size in _WRITE_SIZES]

    def _graph(self, size: int) -> Graph:
        def program(write: _Write[Tensor]) -> None:
            self.flat.index_copy_(0, write.offsets, write.tokens)

        def idle_inputs() -> _Write[np.ndarray]:
            return self._inputs(np.zeros(0, np.int64), np.zeros(0, np.int32), size)

        return Graph(f"write of {size} tokens", program, idle_inputs)

    def _inputs(self, offsets: Ints, tokens: np.ndarray, size: int) -> _Write[np.ndarray]:
        return _Write(padded(offsets, size, self.padding_offset), padded(tokens, size, 0))
