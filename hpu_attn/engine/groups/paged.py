"""Attention over paged keys and values: full, windowed, chunked or latent."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.fp8 import fp8_max
from hpu_attn.attention.cache.layout import FP8, CacheLayout
from hpu_attn.attention.cache.specs import CacheSpec, allocate_caches
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.kernel import Kernel, Part
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.planning.advancing import one_token_later
from hpu_attn.attention.planning.batch import Array, Batch, Ints, PaddingIndex, ranges
from hpu_attn.attention.planning.decode import DecodeIndex, DecodeShape
from hpu_attn.attention.planning.planner import PartPlan
from hpu_attn.attention.planning.prefill import PrefillIndex, PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Shape
from hpu_attn.attention.planning.step_time import GroupTime
from hpu_attn.attention.planning.windows import plan_for_window
from hpu_attn.config.errors import positive_float
from hpu_attn.device.cuts import Cut
from hpu_attn.engine.context import ContextEntry
from hpu_attn.engine.groups.base import (
    CachedLayer,
    CacheGroup,
    CacheSetup,
    GroupLayout,
    GroupPart,
    Layers,
    NextTokens,
    PassPlan,
    specs_of,
)
from hpu_attn.engine.groups.lagging import index_without_lags, slots_without_lags
from hpu_attn.engine.inputs import PassInputs
from hpu_attn.engine.options import Options
from hpu_attn.engine.programs import padded

_CHECKPOINT_FP8_MAX = 448  # A checkpoint's scales are for this range, which a Gaudi 2 lacks.


Index = DecodeIndex[Array] | PrefillIndex[Array]


class PagedInputs(NamedTuple, Generic[Array]):
    slots: Array  # where each token's K and V are written
    shapes: tuple[Shape, ...]  # one for each part of the pass, and none if it is cut
    indices: tuple[Index[Array], ...]  # likewise
    earlier_slots: Array | None = None  # With lags, [tokens, the most]: its slot for each of them.


class PartInputs(NamedTuple, Generic[Array]):
    """One part of a cut pass."""

    shape: Shape
    part_index: Index[Array]
    buffer_rows: Array  # each query's row in the `CutBuffers`
    positions: Array | None  # of its queries, which only chunked layers need
    table_rows: Array | None = None  # With lags, the token table's row for each of a decode's.


class AttentionMetadata(NamedTuple):
    """What a group's layers read during a pass."""

    slots: Tensor
    parts: tuple[Part, ...]  # none if the pass is cut
    padding: PaddingIndex[Tensor] | None  # as in `PassInputs`
    step_indices: Tensor  # as in `TokenInputs`


class PartMetadata(NamedTuple):
    """What they read for one part of a cut pass."""

    part: Part
    buffer_rows: Tensor


class HeadSizes(NamedTuple):
    heads: int
    query: int
    value: int


class CutBuffers(NamedTuple):
    """Queries and their results pass through these at a cut. All layers of one size share them.

    Token i of the step has row i. The pass's padding has the row after the last token's, and the
    parts' padding the next. So each reads a row that nothing writes, and finds zeros.
    """

    queries: Tensor
    outputs: Tensor

    @classmethod
    def zeros(cls, size: HeadSizes, setup: CacheSetup) -> "CutBuffers":
        rows = setup.limits.max_num_batched_tokens + 2
        device = setup.options.device.torch_device
        with torch.inference_mode(False):
            queries = torch.zeros(rows, size.heads, size.query, dtype=setup.dtype, device=device)
            return cls(queries, queries.new_zeros(rows, size.heads, size.value))


class PagedGroup(CacheGroup[PagedInputs[np.ndarray], PagedInputs[Tensor]]):
    """The widest group runs the parts as they are planned. Any other derives its plan from it."""

    part_types = (DecodeShape, PrefillShape)

    def __init__(
        self, layout: GroupLayout, caches: Mapping[str, KVCache], setup: CacheSetup
    ) -> None:
        super().__init__(layout, {name: caches[name] for name in layout.layers if name in caches})
        attentions = attention_layers(setup.layers)
        self._layers = [attentions[name] for name in layout.layers]
        self.cut_layers = self._layers
        for name, layer in zip(layout.layers, self._layers, strict=True):
            source = layer.source or name
            cache = attentions[source].with_scales(caches[source], setup.options)
            layer.attach(cache, self.entry, setup.options)
        cache = self._layers[0].cache
        self._lags = setup.lags
        reach = layout.window  # The plan holds the blocks that the window has at any lag.
        if reach and setup.lags:
            reach += setup.lags.most
        size = replace(self._layers[0].kernel_for(cache.layout, setup.options).size, window=reach)
        time = GroupTime(setup.time.card, size, setup.limits.block_size)
        # Every step asks again, for one of a few buckets. Exact shapes are countless.
        self._narrowed = lru_cache(maxsize=4096)(time.narrowed)
        self._is_widest = layout == setup.widest
        self._has_widests_table = layout.table == setup.widest.table
        self._is_chunked = any(layer.chunk_size for layer in self._layers)
        self._dtype = setup.dtype
        self._block_size = setup.limits.block_size
        self._block_stride = cache.block_stride
        self._scratch_slot = cache.layout.num_slots
        self._padding_row = setup.limits.max_num_batched_tokens + 1  # of a part, in `CutBuffers`

    @classmethod
    def create(cls, layouts: Sequence[GroupLayout], setup: CacheSetup) -> list["PagedGroup"]:
        options = setup.options
        specs = specs_of(attention_layers(setup.layers), options, setup.limits)
        tables = [[name for name in table if name in specs] for table in setup.tables]
        device = options.device.torch_device
        caches = allocate_caches(specs, tables, setup.limits.num_blocks, device, options.profile)
        for cache in caches.values():
            cache.saturated = setup.saturated
        layers = attention_layers(setup.layers).values()
        if options.bucketing or any(layer.image_tokens for layer in layers):
            _give_cut_buffers(layers, setup)
        return [cls(layout, caches, setup.for_group(layout)) for layout in layouts]

    def plan(self, batch: Batch, forward_pass: PassPlan) -> PagedInputs[np.ndarray]:
        batch = self._in_cache(batch)
        _, slots = batch.positions_and_slots()
        slots = np.append(slots, self._scratch_slot)  # for the index -1 of padding
        shapes = []
        indices = []
        if not forward_pass.shape.is_cut:
            for part in forward_pass.parts:
                shape, index = self._shape_and_index(batch, forward_pass, part)
                shapes.append(shape)
                indices.append(index)
        step_indices = forward_pass.step_indices
        earlier_slots = None
        if self._lags:
            of_padding = np.full((1, self._lags.most), self._scratch_slot)
            by_token = np.concatenate([batch.earlier_slots(self._lags.most), of_padding])
            earlier_slots = by_token[step_indices]
        return PagedInputs(slots[step_indices], tuple(shapes), tuple(indices), earlier_slots)

    def idle_inputs(self, shape: PassShape) -> PagedInputs[np.ndarray]:
        shapes = tuple(self._shape(part) for part in shape.parts)
        slots = np.full(shape.tokens, self._scratch_slot)
        indices = tuple(part.idle_index() for part in shapes)
        earlier_slots = slots[:, None].repeat(self._lags.most, 1) if self._lags else None
        return PagedInputs(slots, shapes, indices, earlier_slots)

    def advance(
        self, inputs: PagedInputs[np.ndarray], next_tokens: NextTokens
    ) -> PagedInputs[np.ndarray] | None:
        # A window drops blocks as it moves, so its plan does not follow from the last one.
        if self.layout.window or not self._is_widest:
            return None
        [shape] = inputs.shapes
        [last_index] = inputs.indices
        assert isinstance(shape, DecodeShape)
        assert isinstance(last_index, DecodeIndex)
        new_blocks = next_tokens.new_blocks[self.layout.table]
        index = one_token_later(shape, last_index, next_tokens.growing, new_blocks)
        if index is None:
            return None
        slots = inputs.slots + next_tokens.increments
        slots[next_tokens.growing] = new_blocks * self._block_size
        return inputs._replace(slots=slots, indices=(index,))  # No steady decode lags.

    def for_layers(
        self, inputs: PagedInputs[Tensor], whole: PassInputs[Tensor]
    ) -> AttentionMetadata:
        positions: Sequence[Tensor | None] = [None] * len(inputs.shapes)
        if self._is_chunked and inputs.shapes:
            positions = _by_part(whole.tokens.positions, inputs.shapes, whole.padding)
        slots = inputs.slots
        indices = list(inputs.indices)
        if whole.lags is not None:
            assert inputs.earlier_slots is not None
            slots = slots_without_lags(slots, inputs.earlier_slots, whole.lags)
            for i, lags in enumerate(_by_part(whole.lags, inputs.shapes, whole.padding)):
                indices[i] = index_without_lags(indices[i], lags[:: inputs.shapes[i].queries])
        parts = []
        for i, shape in enumerate(inputs.shapes):
            parts.append(self._with_masks(shape, indices[i], positions[i]))
        return AttentionMetadata(slots, tuple(parts), whole.padding, whole.tokens.step_indices)

    def part_shapes(self, buckets: Buckets) -> list[Shape]:
        return buckets.parts

    def plan_parts(self, batch: Batch, forward_pass: PassPlan) -> list[GroupPart]:
        batch = self._in_cache(batch)
        return [
            GroupPart(part.shape, self._part_inputs(batch, forward_pass, part))
            for part in forward_pass.parts
        ]

    def _in_cache(self, batch: Batch) -> Batch:
        """Number the blocks as these layers' caches do. The widest group's are never changed."""
        if self._block_stride == 1:
            return batch
        return replace(batch, blocks=batch.blocks * self._block_stride)

    def _part_inputs(
        self, batch: Batch, forward_pass: PassPlan, part: PartPlan
    ) -> PartInputs[np.ndarray]:
        shape, index = self._shape_and_index(batch, forward_pass, part)
        buffer_rows = np.where(part.token_indices < 0, self._padding_row, part.token_indices)
        positions = None
        if self._is_chunked:
            by_token = ranges(batch.context_lens, batch.query_lens)
            positions = np.append(by_token, 0)[part.token_indices]
        table_rows = self._table_rows(shape, forward_pass.rows[part.rows.sequences])
        return PartInputs(shape, index, buffer_rows, positions, table_rows)

    def _table_rows(self, shape: Shape, real_rows: Ints) -> Ints | None:
        if self._lags is None or isinstance(shape, PrefillShape):  # A prompt never lags.
            return None
        return padded(real_rows, shape.rows, self._lags.padding_row)

    def idle_part(self, shape: Shape) -> PartInputs[np.ndarray]:
        shape = self._shape(shape)
        buffer_rows = np.full(shape.tokens, self._padding_row)
        positions = np.zeros(shape.tokens, np.int64) if self._is_chunked else None
        table_rows = self._table_rows(shape, np.zeros(0, np.int64))
        return PartInputs(shape, shape.idle_index(), buffer_rows, positions, table_rows)

    def part_for_layers(self, inputs: PartInputs[Tensor]) -> PartMetadata:
        index = inputs.part_index
        positions = inputs.positions
        if self._lags and inputs.table_rows is not None:
            lags = self._lags.of_rows(inputs.table_rows)
            index = index_without_lags(index, lags)
            if positions is not None:
                positions = (positions.view(len(lags), -1) - lags[:, None]).flatten()
        return PartMetadata(self._with_masks(inputs.shape, index, positions), inputs.buffer_rows)

    def _with_masks(self, shape: Shape, index: Index[Tensor], positions: Tensor | None) -> Part:
        part = Part(shape, index, masks={}, positions=positions)
        for layer in self._layers:  # Built here, the masks are only read by the layers' graphs.
            layer.kernel.masks(part, self._dtype)
        return part

    def _shape(self, shape: Shape) -> Shape:
        if self._is_widest:
            return shape
        return self._narrowed(shape, self._has_widests_table)

    def _shape_and_index(
        self, batch: Batch, forward_pass: PassPlan, part: PartPlan
    ) -> tuple[Shape, Index[np.ndarray]]:
        if self._is_widest:
            return part.shape, part.index
        shape = self._shape(part.shape)
        if len(part.rows.sequences) == 0:
            return shape, shape.idle_index()
        plan = plan_for_window(part, forward_pass.batch, batch, shape, forward_pass.is_bucketed)
        return plan.shape, plan.index


class KvScales(NamedTuple):
    """An FP8 cache stores a layer's keys and values divided by these."""

    key: float
    value: float


@dataclass(eq=False)
class AttentionLayer(CachedLayer[CacheSpec]):
    """One layer's cache write and attention. Its fields may change until it is attached."""

    kind = PagedGroup

    num_heads: int
    num_kv_heads: int
    head_size: int
    kv_lora_rank: int | None = None
    _: KW_ONLY
    scale: float
    sliding_window: int | None = None
    chunk_size: int | None = None  # A query then sees only the chunk in which it lies.
    alibi_slopes: Sequence[float] | None = None
    logit_softcap: float | None = None
    sinks: Tensor | None = None
    source: str | None = None  # an earlier layer, whose keys and values this one reads as its own
    image_tokens: int = 0  # If set, an image's tokens see each other, and there are up to so many.
    # Only an FP8 cache has scales. A layer has one of these at most, and else its scales are 1.
    checkpoint_scales: KvScales | None = None
    calibrated_scales: KvScales | None = None  # These are for the device's range already.
    cut_buffers: CutBuffers = field(init=False, repr=False)  # where a pass may be cut

    def set_scales(self, key_scale: float, value_scale: float) -> None:
        """Take a checkpoint's scales."""
        self.checkpoint_scales = KvScales(
            positive_float("k_scale", key_scale), positive_float("v_scale", value_scale)
        )

    def spec(self, options: Options, limits: Limits) -> CacheSpec:
        window = self.chunk_size or self.sliding_window
        if not window or window >= limits.max_model_len:
            window = None
        return CacheSpec(
            limits.block_size,
            self.num_kv_heads,
            self.head_size,
            options.cache_dtype,
            window,
            self.kv_lora_rank,
            self.source,
        )

    def attach(
        self, cache: KVCache, entry: ContextEntry[AttentionMetadata], options: Options
    ) -> None:
        """Call it once the weights are loaded, since the sinks are among them."""
        self.cache = cache
        self._caches_by_heads = cache.split_by_heads()
        self.kernel = self.kernel_for(self._caches_by_heads[0].layout, options)
        # A graph that read the source's name could serve no layer with another.
        self._writes_cache = self.source is None
        self.entry = entry
        self.cut = Cut(options.device.graphs.at_cut)

    def kernel_for(self, layout: CacheLayout, options: Options) -> Kernel:
        """The kernel serves those of the layer's heads whose keys lie in a cache of `layout`."""
        heads = self.num_heads * layout.num_kv_heads // self.num_kv_heads
        scoring = Scoring.checked(
            heads,
            torch.device(layout.device),
            scale=self.scale,
            sliding_window=self.chunk_size or self.sliding_window,
            alibi_slopes=self.alibi_slopes,
            logit_softcap=self.logit_softcap,
            sinks=self.sinks,
            chunked=self.chunk_size is not None,
        )
        return Kernel(options.kernel, layout, heads, scoring, options.arithmetic)

    def attend(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> Tensor:
        """All are [tokens, heads or kv_heads, size]. A latent cache does not read `value`.

        A layer with a `source` reads only the query.
        """
        metadata = self.entry.read()
        if self._writes_cache:
            assert key is not None
            assert value is not None
            self.cache.store(key, value, metadata.slots)
        if not metadata.parts:
            return self._attend_at_cut(query, metadata.step_indices)
        if metadata.padding is None:
            return self._attend_parts(query, metadata.parts)
        return self._attend_by_index(query, metadata.parts, metadata.padding)

    def store(self, key: Tensor, value: Tensor) -> None:
        """Write K and V as `attend` does, for a pass that needs no attention."""
        self.cache.store(key, value, self.entry.read().slots)

    def run_part(self, arguments: PartMetadata) -> None:
        """Attend for one part of a cut pass, whose queries are in the buffer."""
        query = self.cut_buffers.queries.index_select(0, arguments.buffer_rows)
        output = self._attend_parts(query, [arguments.part])
        self.cut_buffers.outputs.index_copy_(0, arguments.buffer_rows, output)

    def _attend_parts(self, query: Tensor, parts: Sequence[Part]) -> Tensor:
        """The query has the parts' tokens end to end."""
        caches = self._caches_by_heads
        if len(caches) == 1:
            return self.kernel.run(query, caches[0], parts)
        queries = query.chunk(len(caches), 1)
        outputs = [self.kernel.run(queries[i], cache, parts) for i, cache in enumerate(caches)]
        return torch.cat(outputs, 1)

    def _attend_at_cut(self, query: Tensor, step_indices: Tensor) -> Tensor:
        buffers = self.cut_buffers
        buffers.queries.index_copy_(0, step_indices, query.to(buffers.queries.dtype))
        self.cut.reach()
        return buffers.outputs.index_select(0, step_indices).to(query.dtype)

    def _attend_by_index(
        self, query: Tensor, parts: Sequence[Part], padding: PaddingIndex[Tensor]
    ) -> Tensor:
        queries = query.index_select(0, padding.pad).split([part.shape.tokens for part in parts])
        outputs = []
        for i, part in enumerate(parts):
            outputs.append(self._attend_parts(queries[i], [part]))
        outputs.append(query.new_zeros(1, *outputs[0].shape[1:]))  # for the pass's padding
        return torch.cat(outputs).index_select(0, padding.unpad)

    def with_scales(self, cache: KVCache, options: Options) -> KVCache:
        """Give the cache with the scales by which this layer writes it."""
        if cache.layout.dtype != FP8:
            return cache
        scales = self.calibrated_scales
        if self.checkpoint_scales:
            maximum = fp8_max(options.profile)
            scales = KvScales(
                self.checkpoint_scales.key * _CHECKPOINT_FP8_MAX / maximum,
                self.checkpoint_scales.value * _CHECKPOINT_FP8_MAX / maximum,
            )
        if scales is None:
            return cache
        if options.kernel == "fused":
            return cache.scaled(scales.key, scales.value)
        # As numbers they would be constants, and each layer would need a graph of its own.
        device = cache.layout.device
        return cache.scaled(
            torch.tensor(scales.key).to(device), torch.tensor(scales.value).to(device)
        )


def attention_layers(layers: Layers) -> dict[str, AttentionLayer]:
    return {name: layer for name, layer in layers.items() if isinstance(layer, AttentionLayer)}


def _give_cut_buffers(layers: Iterable[AttentionLayer], setup: CacheSetup) -> None:
    by_size: dict[HeadSizes, CutBuffers] = {}
    for layer in layers:
        size = HeadSizes(layer.num_heads, layer.head_size, layer.kv_lora_rank or layer.head_size)
        if size not in by_size:
            by_size[size] = CutBuffers.zeros(size, setup)
        layer.cut_buffers = by_size[size]


def _by_part(
    by_token: Tensor, shapes: Sequence[Shape], padding: PaddingIndex[Tensor] | None
) -> Sequence[Tensor]:
    """Lay out a number for each token of a pass as the tokens of its parts lie."""
    if not shapes:
        return []
    if padding is not None:
        by_token = by_token.index_select(0, padding.pad)
    return by_token.split([shape.tokens for shape in shapes])
