"""An encoder's attention. Each input comes whole in one step, so the group has no cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.kernels import bidirectional
from hpu_attn.attention.kernels.config import KernelConfig
from hpu_attn.attention.kernels.kernel import Kernel
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.kernels.softmax import joined
from hpu_attn.attention.planning.batch import Array, Batch, PaddingIndex
from hpu_attn.attention.planning.shapes import PassShape, Shape
from hpu_attn.cost.model_size import AttentionSize
from hpu_attn.engine.context import ContextEntry
from hpu_attn.engine.groups.base import (
    CachedLayer,
    CacheGroup,
    CacheSetup,
    GroupLayout,
    Layers,
    PassPlan,
)
from hpu_attn.engine.inputs import PassInputs
from hpu_attn.engine.options import Options

_PADDING = -1  # To a mask, all padding is one more input.


class EncoderInputs(NamedTuple, Generic[Array]):
    shapes: tuple[Shape, ...]  # of the pass's parts
    # [rows, length]: which of the step's inputs each token of a bucket's one part belongs to. An
    # exact pass has none, since each input is a part.
    input_numbers: Array | None


class EncoderMetadata(NamedTuple):
    """What the group's layers read during a pass."""

    shapes: tuple[Shape, ...]
    masks: tuple[Tensor, ...]  # none in an exact pass
    padding: PaddingIndex[Tensor] | None  # as in `PassInputs`


class EncoderSpec(NamedTuple):
    window: None = None


class EncoderGroup(CacheGroup[EncoderInputs[np.ndarray], EncoderInputs[Tensor]]):
    reads_blocks = False

    def __init__(self, layout: GroupLayout, setup: CacheSetup) -> None:
        super().__init__(layout, caches={})
        layers = encoder_layers(setup.layers)
        for name in layout.layers:
            layers[name].attach(self.entry, setup.options)
        self._config = layers[layout.layers[0]].config
        self._dtype = setup.dtype
        self._is_bucketed = setup.options.bucketing

    @classmethod
    def create(cls, layouts: Sequence[GroupLayout], setup: CacheSetup) -> list["EncoderGroup"]:
        return [cls(layout, setup) for layout in layouts]

    def plan(self, batch: Batch, forward_pass: PassPlan) -> EncoderInputs[np.ndarray]:
        shapes = forward_pass.shape.parts
        if not self._is_bucketed:
            return EncoderInputs(shapes, None)
        [part] = forward_pass.parts
        by_token = np.arange(len(batch.query_lens)).repeat(batch.query_lens)
        numbers = np.append(by_token, _PADDING)[part.token_indices]
        return EncoderInputs(shapes, numbers.reshape(part.shape.rows, part.shape.queries))

    def idle_inputs(self, shape: PassShape) -> EncoderInputs[np.ndarray]:
        [part] = shape.parts
        return EncoderInputs(shape.parts, np.full((part.rows, part.queries), _PADDING))

    def for_layers(
        self, inputs: EncoderInputs[Tensor], whole: PassInputs[Tensor]
    ) -> EncoderMetadata:
        masks: tuple[Tensor, ...] = ()
        if inputs.input_numbers is not None:
            masks = bidirectional.row_masks(self._config, inputs.input_numbers, self._dtype)
        return EncoderMetadata(inputs.shapes, masks, whole.padding)


@dataclass(eq=False)
class EncoderLayer(CachedLayer[EncoderSpec]):
    kind = EncoderGroup
    source = None  # It reads no other layer's keys and values.

    num_heads: int
    head_size: int
    scale: float

    def spec(self, options: Options, limits: Limits) -> EncoderSpec:
        return EncoderSpec()

    def attach(self, entry: ContextEntry[EncoderMetadata], options: Options) -> None:
        self.entry = entry
        self.config = KernelConfig(
            self._layout(options), self.num_heads, Scoring(self.scale), options.arithmetic
        )

    def size(self, num_layers: int, options: Options) -> AttentionSize:
        """Describe so many layers like this one to the model of a card's time."""
        layout = self._layout(options)
        kernel = Kernel("portable", layout, self.num_heads, Scoring(self.scale), options.arithmetic)
        return replace(kernel.size, layers=num_layers)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, head_size]."""
        metadata = self.entry.read()
        if not metadata.masks:
            return self._attend_exactly(query, key, value, metadata.shapes)
        [shape] = metadata.shapes
        padding = metadata.padding

        def in_rows(tokens: Tensor) -> Tensor:
            if padding is not None:
                tokens = tokens.index_select(0, padding.pad)
            return tokens.unflatten(0, (shape.rows, shape.queries))

        output = bidirectional.attend_in_rows(
            self.config, in_rows(query), in_rows(key), in_rows(value), metadata.masks
        ).flatten(0, 1)
        if padding is None:
            return output
        for_padding = output.new_zeros(1, *output.shape[1:])
        return torch.cat([output, for_padding]).index_select(0, padding.unpad)

    def _attend_exactly(
        self, query: Tensor, key: Tensor, value: Tensor, shapes: Sequence[Shape]
    ) -> Tensor:
        lengths = [shape.tokens for shape in shapes]
        queries = query[None].split(lengths, 1)
        keys = key[None].split(lengths, 1)
        values = value[None].split(lengths, 1)
        outputs = []
        for i in range(len(lengths)):
            outputs.append(bidirectional.attend_alone(self.config, queries[i], keys[i], values[i]))
        return joined(outputs, dim=1)[0]

    def _layout(self, options: Options) -> CacheLayout:
        """The kernels take the sizes of K and V from a cache's layout, though none is allocated."""
        device = options.device.torch_device
        return CacheLayout(1, 1, self.num_heads, self.head_size, options.cache_dtype, device)


def encoder_layers(layers: Layers) -> dict[str, EncoderLayer]:
    return {name: layer for name, layer in layers.items() if isinstance(layer, EncoderLayer)}
