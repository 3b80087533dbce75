"""The model's forward pass as a program over static buffers, which is what a graph holds."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, Shape
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.adapters import AdapterSlots
from hpu_attn.engine.context import ForwardContext
from hpu_attn.engine.groups.base import CacheGroup
from hpu_attn.engine.inputs import PassInputs
from hpu_attn.engine.model import Model
from hpu_attn.engine.options import Options
from hpu_attn.engine.token_table import TokenTable


class Forward:
    """A step may take several passes, and each reads and writes its rows of the step's buffers.

    Args:
        idle_inputs: gives the inputs of a pass of given shapes in which all tokens are padding.
        prompt_captures: for each bucket that only prompts use, whether it may be captured.
    """

    def __init__(
        self,
        model: Model,
        groups: Sequence[CacheGroup],
        table: TokenTable,
        max_tokens: int,
        idle_inputs: Callable[[Sequence[Shape]], PassInputs[np.ndarray]],
        prompt_captures: dict[Hashable, bool],
    ) -> None:
        self._model = model
        self._groups = groups
        self._table = table
        self._idle_inputs = idle_inputs
        self._prompt_captures = prompt_captures
        self.received, self.results = model.buffers(max_tokens + 1)  # The last row takes padding.
        entries = [group.entry for group in groups]
        self.adapter_slots = None
        if model.adapters:
            self.adapter_slots = AdapterSlots(model.adapters, table)
            entries.append(model.adapters.entry)
        self._context = ForwardContext(entries)

    def graph(self, shapes: Sequence[Shape]) -> Graph:
        """Give one forward pass over parts of these shapes."""
        key = shapes[0] if len(shapes) == 1 else tuple(shapes)
        may_capture = self._prompt_captures.get(key)
        return Graph(
            key,
            self._run,
            partial(self._idle_inputs, shapes),
            is_prompt=may_capture is not None,
            may_capture=may_capture is not False,
            tokens=sum(shape.tokens for shape in shapes),
        )

    def _run(self, inputs: PassInputs[Tensor]) -> None:
        tokens = inputs.tokens
        self._context.open(self._for_layers(inputs))
        ids = self._table.flat.index_select(0, tokens.table_offsets).long()
        received = {
            name: buffer.index_select(0, tokens.step_indices)
            for name, buffer in self.received.items()
        }
        outputs = self._model.forward(ids, tokens.positions, received)
        self._context.close()
        for name, buffer in self.results.items():
            buffer.index_copy_(0, tokens.step_indices, outputs[name])

    def _for_layers(self, inputs: PassInputs[Tensor]) -> list[object]:
        """Gives a value for each entry of the context."""
        values = []
        for group, group_inputs in zip(self._groups, inputs.groups, strict=True):
            values.append(group.for_layers(group_inputs, inputs))
        if self.adapter_slots:
            values.append(self.adapter_slots.mask(inputs.tokens.table_offsets))
        return values


def prompt_captures(
    buckets: Buckets | None, options: Options, limits: Limits
) -> dict[Hashable, bool]:
    """Say for each bucket that only prompts use whether it may be captured."""
    if buckets is None:
        return {}
    shapes = set(buckets.prompt_parts) - set(buckets.decode)
    if not options.device.graphs.keeps_activations:
        return dict.fromkeys(shapes, True)
    most = options.max_capture_size
    if most is None:
        most = limits.max_num_batched_tokens
    return {shape: _tokens_with_context(shape, limits.block_size) <= most for shape in shapes}


def _tokens_with_context(shape: Shape, block_size: int) -> int:
    if isinstance(shape, PrefillShape):
        return shape.rows * (shape.queries + shape.context)
    return max(shape.tokens, shape.blocks * block_size)  # The blocks hold its own tokens too.
