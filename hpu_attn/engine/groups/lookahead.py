"""Lets the tokens of an image see each other, in the attention layers that ask for it.

A step with such tokens is a cut pass. At each cut the usual parts run first, and then one more part
for each image replaces its tokens' results. So the graphs of text hold nothing of this.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.kernels.kernel import Part
from hpu_attn.attention.planning.batch import Array, Batch
from hpu_attn.attention.planning.lookahead import LookaheadIndex, LookaheadShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape
from hpu_attn.engine.groups.base import (
    CacheGroup,
    CacheSetup,
    GroupLayout,
    GroupPart,
    NextTokens,
    PassPlan,
)
from hpu_attn.engine.groups.paged import AttentionLayer, attention_layers
from hpu_attn.engine.programs import geometric_sizes, padded_size

_SHORTEST_CONTEXT = 256  # Less would save too little to pay for a graph.


class LookaheadInputs(NamedTuple, Generic[Array]):
    shape: LookaheadShape
    part_index: LookaheadIndex[Array]
    buffer_rows: Array  # each query's row in the `CutBuffers`


class LookaheadMetadata(NamedTuple):
    """What a layer reads for one image."""

    earlier: Part
    later: Part
    reverse: Tensor
    buffer_rows: Tensor


class LookaheadLayer:
    """It works at the cut of an attention layer, on that layer's cache and buffers."""

    def __init__(self, layer: AttentionLayer) -> None:
        self.cut = layer.cut
        self.earlier_kernel = layer.kernel
        # A window hides only earlier keys.
        self.later_kernel = replace(
            layer.kernel, scoring=replace(layer.kernel.scoring, window=None)
        )
        self._caches = layer.cache.split_by_heads()
        self._buffers = layer.cut_buffers

    def run_part(self, arguments: LookaheadMetadata) -> None:
        reverse = arguments.reverse
        queries = self._buffers.queries.index_select(0, arguments.buffer_rows)
        outputs = []
        for query, cache in zip(queries.chunk(len(self._caches), 1), self._caches, strict=True):
            earlier = self.earlier_kernel.attend(query, cache, arguments.earlier, with_lse=True)
            reversed_query = query.index_select(0, reverse)
            later = self.later_kernel.attend(reversed_query, cache, arguments.later, with_lse=True)
            assert earlier.lse is not None
            assert later.lse is not None
            log_ratio = (later.lse.index_select(0, reverse) - earlier.lse)[..., None]
            output = earlier.output * (-log_ratio).sigmoid()
            output = output + later.output.index_select(0, reverse) * log_ratio.sigmoid()
            outputs.append(output.to(query.dtype))
        self._buffers.outputs.index_copy_(0, arguments.buffer_rows, torch.cat(outputs, 1))


class LookaheadGroup(CacheGroup[tuple[()], tuple[()]]):
    """Those layers of one paged group that look ahead. It owns no cache, and has only parts."""

    part_types = (LookaheadShape,)

    def __init__(self, layout: GroupLayout, longest_context: int, setup: CacheSetup) -> None:
        super().__init__(layout, {})
        attentions = attention_layers(setup.layers)
        first = attentions[layout.layers[0]]
        self._layers = [LookaheadLayer(attentions[name]) for name in layout.layers]
        self.cut_layers = self._layers
        self._tokens = first.image_tokens
        self._block_stride = first.cache.block_stride
        sizes = geometric_sizes(longest_context, 4)
        self._contexts = [size for size in sizes[:-1] if size >= _SHORTEST_CONTEXT] + sizes[-1:]
        self._dtype = setup.dtype
        self._padding_row = setup.limits.max_num_batched_tokens + 1

    @classmethod
    def create(cls, layouts: Sequence[GroupLayout], setup: CacheSetup) -> list["LookaheadGroup"]:
        """`layouts` are those of all other groups, whose layers must be attached."""
        attentions = attention_layers(setup.layers)
        looking = {name for name, layer in attentions.items() if layer.image_tokens}
        found = []
        for layout in layouts:
            if names := tuple(name for name in layout.layers if name in looking):
                found.append(layout._replace(kind=cls, layers=names))
        contexts = [layout.window or setup.limits.max_model_len for layout in found]
        return [cls(layout, max(contexts), setup) for layout in found]

    def plan(self, batch: Batch, forward_pass: PassPlan) -> tuple[()]:
        return ()

    def idle_inputs(self, shape: PassShape) -> tuple[()]:
        return ()

    def advance(self, inputs: tuple[()], next_tokens: NextTokens) -> tuple[()]:
        return ()

    def part_shapes(self, buckets: Buckets) -> list[LookaheadShape]:
        return [LookaheadShape(self._tokens, context) for context in self._contexts]

    def plan_parts(self, batch: Batch, forward_pass: PassPlan) -> list[GroupPart]:
        runs = forward_pass.image_runs
        if runs is None:
            return []
        batch = replace(batch, blocks=batch.blocks * self._block_stride)
        parts = []
        for i, start in enumerate(runs.starts.tolist()):
            context = min(start, self._contexts[-1])
            shape = LookaheadShape(int(runs.lengths[i]) - 1, context)
            if forward_pass.is_bucketed:
                shape = LookaheadShape(self._tokens, padded_size(context, self._contexts))
            in_window = self._in_window(shape)
            index, step_indices = in_window.plan(batch, runs.select([i]))
            buffer_rows = np.where(step_indices < 0, self._padding_row, step_indices)
            parts.append(GroupPart(shape, LookaheadInputs(in_window, index, buffer_rows)))
        return parts

    def idle_part(self, shape: LookaheadShape) -> LookaheadInputs[np.ndarray]:
        shape = self._in_window(shape)
        return LookaheadInputs(shape, shape.idle_index(), np.full(shape.tokens, self._padding_row))

    def part_for_layers(self, inputs: LookaheadInputs[Tensor]) -> LookaheadMetadata:
        index = inputs.part_index
        earlier = Part(inputs.shape.earlier, index.earlier, masks={})
        later = Part(inputs.shape.later, index.later, masks={})
        for layer in self._layers:  # Built here, the masks are only read by the layers' graphs.
            layer.earlier_kernel.masks(earlier, self._dtype, with_lse=True)
            layer.later_kernel.masks(later, self._dtype, with_lse=True)
        return LookaheadMetadata(earlier, later, index.reverse, inputs.buffer_rows)

    def _in_window(self, shape: LookaheadShape) -> LookaheadShape:
        return replace(shape, context=min(shape.context, self.layout.window or shape.context))
