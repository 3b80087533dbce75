"""The model's forward pass as a program over static buffers, which is what a graph holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hpu_attn.engine.model import Metadata, Model
from hpu_attn.engine.token_table import TokenTable
from hpu_attn.graphs.graph_set import Graph
from hpu_attn.kernels.kernel import Part
from hpu_attn.planning.planner import PartPlan
from hpu_attn.planning.step_time import Shape


class Tokens(NamedTuple):
    """One number of each kind for every token, as arrays or as tensors."""

    cells: Any  # where the token table holds its id
    positions: Any
    slots: Any
    indices: Any  # in the step, which is where its results go


class Inputs(NamedTuple):
    tokens: Tokens
    indices: tuple[Any, ...]  # a DecodeIndex or PrefillIndex for each part


class Forward:
    """A step may take several forward passes, and each writes its rows of the step's buffers.

    Padding goes to the caches' scratch slot, and to one more row of those buffers.
    """

    def __init__(self, model: Model, table: TokenTable, max_tokens: int) -> None:
        """The model's layers must have their caches."""
        self._model, self._table = model, table
        self._kernels = [layer.kernel for layer in model.layers.values()]
        scratch_slot = self._kernels[0].layout.num_slots
        self._padding = np.array(Tokens(table.scratch_cell, 0, scratch_slot, max_tokens))[:, None]
        self.received, self.results = model.buffers(max_tokens + 1)

    def graph(self, shapes: Sequence[Shape]) -> Graph:
        """One forward pass over parts of these shapes."""

        def idle_inputs() -> Inputs:
            padding = self._padding.repeat(sum(shape.tokens for shape in shapes), 1)
            return Inputs(Tokens(*padding), tuple(shape.idle_index() for shape in shapes))

        key = shapes[0] if len(shapes) == 1 else tuple(shapes)
        return Graph(key, partial(self._run, shapes), idle_inputs)

    def inputs(self, plans: Sequence[PartPlan], tokens: Tokens) -> Inputs:
        """For a forward pass over these parts of a step, which has `tokens`."""
        order = np.concatenate([plan.token_indices for plan in plans])
        padded = np.concatenate([np.array(tokens), self._padding], 1).take(order, 1)
        return Inputs(Tokens(*padded), tuple(plan.index for plan in plans))

    def _run(self, shapes: Sequence[Shape], inputs: Inputs) -> None:
        tokens = inputs.tokens
        parts = tuple([Part(shape, inputs.indices[i], {}) for i, shape in enumerate(shapes)])
        for part in parts:  # Here, so that the layers' graphs only read the masks.
            for kernel in self._kernels:
                kernel.masks(part, self._model.dtype)
        ids = self._table.cells.index_select(0, tokens.cells).long()
        received = {name: x.index_select(0, tokens.indices) for name, x in self.received.items()}
        outputs = self._model.forward(
            ids, tokens.positions, received, Metadata(tokens.slots, parts)
        )
        for name, buffer in self.results.items():
            buffer.index_copy_(0, tokens.indices, outputs[name])
