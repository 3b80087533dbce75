"""The model's forward pass as a program over static buffers, which is what a graph holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np
from torch import Tensor

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.lookahead import LookaheadShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Shape, Workload
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.device.graphs.parts import PartWork
from hpu_attn.engine.adapters import AdapterSlots
from hpu_attn.engine.context import ForwardContext
from hpu_attn.engine.groups.base import CacheGroup, PartShape
from hpu_attn.engine.images import ImageCache
from hpu_attn.engine.inputs import GroupInputs, PassInputs
from hpu_attn.engine.lags import Lags
from hpu_attn.engine.model import Network
from hpu_attn.engine.options import Options
from hpu_attn.engine.token_table import TokenTable
from hpu_attn.ops.recurrent.planning import StateDecodeShape, StateDraftsShape


@dataclass(frozen=True)
class PartKey:
    """Names the graphs that run one shape of a part at the cuts of any pass."""

    shape: PartShape

    def __str__(self) -> str:
        if not isinstance(self.shape, Shape):
            return str(self.shape)
        return f"attention for a {self.shape}"


class Forward:
    """The step's buffers hold its tokens in their order, however a pass lays them out.

    Args:
        idle_inputs: gives the inputs of a pass of a given shape in which all tokens are padding.
        ids_ahead: 1 for a draft head, which takes each position with the id of the next.
    """

    def __init__(
        self,
        model: Network,
        groups: Sequence[CacheGroup],
        table: TokenTable,
        options: Options,
        limits: Limits,
        buckets: Buckets,
        idle_inputs: Callable[[PassShape], PassInputs[np.ndarray]],
        images: ImageCache | None = None,
        *,
        lags: Lags | None = None,
        ids_ahead: int = 0,
    ) -> None:
        self._lags = lags
        self._ids_ahead = ids_ahead
        self._model = model
        self._groups = groups
        self._table = table
        self._buckets = buckets
        self._idle_inputs = idle_inputs
        self._block_size = limits.block_size
        self._most_captured = _most_captured_tokens(options, limits)
        self._plain_decodes = {PassShape.of(shape) for shape in buckets.decode}
        rows = limits.max_num_batched_tokens + 1  # The last row takes padding.
        self.received, self.results = model.buffers(rows)
        entries = [group.entry for group in groups]
        self.adapter_slots = None
        if model.adapters:
            self.adapter_slots = AdapterSlots(model.adapters, table)
            entries.append(model.adapters.entry)
        self._images = images
        if model.images:
            entries.append(model.images.entry)
        self._context = ForwardContext(entries)

    def graph(self, shape: PassShape) -> Graph:
        """Give the forward pass of this shape."""
        is_prompt = shape not in self._plain_decodes
        return Graph(
            shape,
            self._run,
            partial(self._idle_inputs, shape),
            is_prompt=is_prompt,
            may_capture=not is_prompt or self._may_capture(shape.tokens, shape.prompt),
            tokens=shape.tokens,
            has_cuts=shape.is_cut,
        )

    def part_graph(self, shape: PartShape) -> Graph:
        """Give what the layers run at their cuts for a part of this shape."""
        groups = [group for group in self._groups if isinstance(shape, group.part_types)]

        def idle_inputs() -> tuple[GroupInputs, ...]:
            return tuple(group.idle_part(shape) for group in groups)

        def for_layers(inputs: Sequence[GroupInputs]) -> list[object]:
            by_group = zip(groups, inputs, strict=True)
            return [group.part_for_layers(group_inputs) for group, group_inputs in by_group]

        work = PartWork([group.cut_layers for group in groups], for_layers)
        may_capture = self._is_decode_part(shape) or self._may_capture(shape.tokens, shape)
        return Graph(PartKey(shape), work, idle_inputs, is_prompt=True, may_capture=may_capture)

    def part_shapes(self) -> list[PartShape]:
        """Give the shapes of all parts that may run at a cut."""
        shapes = [shape for group in self._groups for shape in group.part_shapes(self._buckets)]
        return list(dict.fromkeys(shapes))

    def decode_graphs(self) -> list[Graph]:
        """Give the passes of plain decodes, with the dearest first."""
        return [self.graph(PassShape.of(shape)) for shape in reversed(self._buckets.decode)]

    def mixed_graphs(self) -> list[Graph]:
        """Give the graphs of all other steps, in the order in which they should get memory.

        Nearly every cut pass has a decode part. Among the rest the smallest come first: they take
        the least memory, and without a graph they lose the largest share of their time.
        """
        buckets = self._buckets
        parts = self.part_shapes()
        decodes = [shape for shape in parts if self._is_decode_part(shape)]
        prompts = [shape for shape in parts if shape not in decodes]
        graphs = []
        for shape in sorted([*buckets.cut, *buckets.mixed, *prompts], key=attrgetter("tokens")):
            if not isinstance(shape, PassShape):
                graphs.append(self.part_graph(shape))
            elif shape not in self._plain_decodes:
                graphs.append(self.graph(shape))
        return [*map(self.part_graph, decodes), *graphs]

    def _is_decode_part(self, shape: PartShape) -> bool:
        is_of_states = isinstance(shape, StateDecodeShape | StateDraftsShape)
        return is_of_states or shape in self._buckets.decode_parts

    def _may_capture(self, tokens: int, prompt: PartShape | None) -> bool:
        return _captured_tokens(tokens, prompt, self._block_size) <= self._most_captured

    def _run(self, inputs: PassInputs[Tensor]) -> None:
        if self._lags:
            inputs = _without_lags(inputs, self._lags)
        tokens = inputs.tokens
        self._context.open(self._for_layers(inputs))
        id_offsets = tokens.table_offsets
        if self._ids_ahead:
            id_offsets = id_offsets + self._ids_ahead
        ids = self._table.flat.index_select(0, id_offsets).long()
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
        if self._images:
            values.append(self._images.inputs(inputs.tokens.step_indices))
        return values


def _without_lags(inputs: PassInputs[Tensor], lags: Lags) -> PassInputs[Tensor]:
    """Move the tokens to their true positions. Each cache group does the same for its inputs."""
    planned = inputs.tokens
    by_token = lags.of_tokens(planned.table_offsets)
    tokens = planned._replace(
        table_offsets=planned.table_offsets - by_token, positions=planned.positions - by_token
    )
    return inputs._replace(tokens=tokens, lags=by_token)


def worth_running(buckets: Buckets, options: Options, limits: Limits) -> Buckets:
    """Leave out the whole mixed steps that may have no graph.

    Cut at attention, such a step runs from graphs, but for the attention of its prompts.
    """
    if not buckets.cut:  # An encoder's passes are all whole.
        return buckets
    most = _most_captured_tokens(options, limits) if options.graphs else math.inf
    mixed = [
        shape
        for shape in buckets.mixed
        if _captured_tokens(shape.tokens, shape.prompt, limits.block_size) <= most
    ]
    return buckets._replace(mixed=mixed)


def _captured_tokens(tokens: int, prompt: PartShape | None, block_size: int) -> int:
    if isinstance(prompt, LookaheadShape):
        prompt = prompt.earlier
    if isinstance(prompt, Shape):
        return max(tokens, _tokens_with_context(prompt, block_size))
    return tokens


def _most_captured_tokens(options: Options, limits: Limits) -> float:
    """Beyond so many tokens, with the prompts' context, only a decode gets a graph."""
    if not options.device.graphs.keeps_activations:
        return math.inf
    if options.max_capture_size is not None:
        return options.max_capture_size
    # An encoder has no context, though its rows have room for more than a step's tokens.
    return math.inf if limits.workload is Workload.ENCODING else limits.max_num_batched_tokens


def _tokens_with_context(shape: Shape, block_size: int) -> int:
    if isinstance(shape, PrefillShape):
        return shape.rows * (shape.queries + shape.context)
    return max(shape.tokens, shape.blocks * block_size)  # The blocks hold its own tokens too.
