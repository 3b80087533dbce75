"""The model's forward pass as a program over static buffers, which is what a graph holds."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from hpu_attn.attention.cache.groups import CacheGroup
from hpu_attn.attention.kernels.kernel import Part
from hpu_attn.attention.planning.batch import Ints, PaddingIndex
from hpu_attn.attention.planning.narrowing import shape_for_window
from hpu_attn.attention.planning.planner import PartPlan
from hpu_attn.attention.planning.step_time import Shape
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.adapters import AdapterSlots
from hpu_attn.engine.model import Model
from hpu_attn.engine.token_table import TokenTable

# Every pass asks again, for one of a few buckets. Exact shapes are countless, hence the bound.
_narrowed = lru_cache(maxsize=4096)(shape_for_window)


class Tokens(NamedTuple):
    """One number of each kind for every token, as arrays or as tensors."""

    cells: Any  # where the token table holds its id
    positions: Any
    slots: Any  # in the first cache group
    indices: Any  # in the step, which is where its results go


class Inputs(NamedTuple):
    tokens: Tokens
    further_slots: tuple[Any, ...]  # for each cache group after the first
    indices: tuple[tuple[Any, ...], ...]  # by group: a DecodeIndex or PrefillIndex for each part
    spread: PaddingIndex | None = None


class Forward:
    """A step may take several forward passes, and each writes its rows of the step's buffers.

    Padding goes to the caches' scratch slot, and to one more row of those buffers.
    """

    def __init__(
        self, model: Model, groups: Sequence[CacheGroup], table: TokenTable, max_tokens: int
    ) -> None:
        """The model's layers must have their caches."""
        self._model, self._table, self._groups = model, table, groups
        self._layers = [[model.layers[name] for name in group.layers] for group in groups]
        self._has_chunks = any(x.kernel.scoring.chunked for x in model.layers.values())
        self._layout = self._layers[0][0].cache.layout
        scratch_slot = self._layout.num_slots
        self._padding = np.array(Tokens(table.scratch_cell, 0, scratch_slot, max_tokens))[:, None]
        self.received, self.results = model.buffers(max_tokens + 1)
        self.adapter_slots = AdapterSlots(model.adapters, table) if model.adapters else None

    def graph(self, shapes: Sequence[Shape], further: Sequence[Sequence[Shape]] = ()) -> Graph:
        """One forward pass over parts of these shapes.

        The `further` groups' shapes are by default those that follow from buckets.
        """
        further = further or self.further_shapes(shapes)
        tokens = sum(shape.tokens for shape in shapes)

        def idle_inputs() -> Inputs:
            padding = Tokens(*self._padding.repeat(tokens, 1))
            indices = tuple(
                tuple(shape.idle_index() for shape in own) for own in (shapes, *further)
            )
            return Inputs(padding, (padding.slots,) * len(further), indices)

        key = shapes[0] if len(shapes) == 1 else tuple(shapes)
        return Graph(key, partial(self._run, [shapes, *further]), idle_inputs, tokens=tokens)

    def further_shapes(self, shapes: Sequence[Shape]) -> list[list[Shape]]:
        """For each cache group after the first."""
        (first, *others), size = self._groups, self._layout.block_size
        return [
            [_narrowed(x, y.window, size, y.table == first.table) for x in shapes] for y in others
        ]

    def inputs(
        self,
        plans: Sequence[Sequence[PartPlan]],
        tokens: Tokens,
        further_slots: Sequence[Ints],
        padded: bool,
    ) -> Inputs:
        """For a forward pass over these parts, by group, of a step that has `tokens`.

        Unless the pass is `padded` to a bucket, the model computes only the real tokens.
        """
        order = np.concatenate([plan.token_indices for plan in plans[0]])
        spread = None
        if not padded and not (real := order >= 0).all():
            order, spread = order[real], PaddingIndex(real.cumsum() - 1, real.nonzero()[0])
        ordered = np.concatenate([np.array(tokens), self._padding], 1).take(order, 1)
        slots = tuple([np.append(own, self._layout.num_slots)[order] for own in further_slots])
        indices = tuple([tuple([plan.index for plan in own]) for own in plans])
        return Inputs(Tokens(*ordered), slots, indices, spread)

    def _run(self, shapes: Sequence[Sequence[Shape]], inputs: Inputs) -> None:
        tokens = inputs.tokens
        positions: Sequence[Any] = [None] * len(shapes[0])
        if self._has_chunks:
            spread = tokens.positions[inputs.spread.pad] if inputs.spread else tokens.positions
            positions = spread.split([shape.tokens for shape in shapes[0]])
        for group, slots in enumerate([tokens.slots, *inputs.further_slots]):
            layers, indices = self._layers[group], inputs.indices[group]
            parts = tuple(
                [Part(x, indices[i], {}, positions[i]) for i, x in enumerate(shapes[group])]
            )
            for part in parts:  # Here, so that the layers' graphs only read the masks.
                for layer in layers:
                    layer.kernel.masks(part, self._model.dtype)
            layers[0].inputs.slots, layers[0].inputs.parts = slots, parts
            layers[0].inputs.spread = inputs.spread
        ids = self._table.cells.index_select(0, tokens.cells).long()
        received = {name: x.index_select(0, tokens.indices) for name, x in self.received.items()}
        if self.adapter_slots:
            self.adapter_slots.begin_pass(tokens.cells)
        outputs = self._model.forward(ids, tokens.positions, received)
        if self.adapter_slots:
            self.adapter_slots.end_pass()
        for layers in self._layers:  # Or a graph would have to give its masks back.
            layers[0].inputs.slots, layers[0].inputs.parts = None, ()
        for name, buffer in self.results.items():
            buffer.index_copy_(0, tokens.indices, outputs[name])
