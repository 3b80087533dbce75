"""Every running request's tokens, on the device.

The forward pass reads its ids here and the sampler adds to them, so a step can be launched before
the host has seen the tokens of the step before.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.planning.batch import Ints, ranges
from hpu_attn.device.graphs.eager import Eager
from hpu_attn.device.graphs.graph_set import Graph, GraphSet

_WRITE_SIZES = (256, 8192)


class Run(NamedTuple):
    """Consecutive tokens of one request."""

    row: int
    position: int
    tokens: Sequence[int]


class _Write(NamedTuple):
    cells: Any
    tokens: Any


class TokenTable:
    """A row for each request, and a last one for padding. A cell is an index into all of them."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.width, self.scratch_cell = width, rows * width
        self.cells = torch.zeros((rows + 1) * width, dtype=torch.int32, device=device)

    @property
    def by_row(self) -> Tensor:
        return self.cells.view(-1, self.width)

    def cells_at(self, rows: Ints | int, positions: Ints) -> Ints:
        return rows * self.width + positions

    def write(self, runs: Sequence[Run], graphs: GraphSet | Eager) -> None:
        """Store tokens that the host knows: prompts, drafts, and those of other stages."""
        starts, counts = np.array([(r * self.width + p, len(tokens)) for r, p, tokens in runs]).T
        cells = ranges(starts, counts)
        # A draft of -1 stands for no token, so any will do.
        tokens = np.concatenate([np.asarray(run.tokens, np.int32) for run in runs]).clip(min=0)
        for start in range(0, len(cells), _WRITE_SIZES[-1]):
            piece = slice(start, start + _WRITE_SIZES[-1])
            size = next(size for size in _WRITE_SIZES if size >= len(cells[piece]))
            graphs.run(self._graph(size), self._padded(cells[piece], tokens[piece], size))

    def graphs(self) -> list[Graph]:
        return [self._graph(size) for size in _WRITE_SIZES]

    def _graph(self, size: int) -> Graph:
        def program(write: _Write) -> None:
            self.cells.index_copy_(0, write.cells, write.tokens)

        return Graph(f"write of {size} tokens", program, lambda: self._padded([], [], size))

    def _padded(self, cells: Any, tokens: Any, size: int) -> _Write:
        write = _Write(np.full(size, self.scratch_cell), np.zeros(size, np.int32))
        write.cells[: len(cells)], write.tokens[: len(cells)] = cells, tokens
        return write
