"""Recurrent layers, such as Gated DeltaNet and Mamba-2, which keep one state for each request.

A running request's state lies at its row of the token table, and a last row takes the padding.
So this group reads no block. With prefix caching, `engine/checkpoints.py` copies states to blocks.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Array, Batch, Ints, ceil_div
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape
from hpu_attn.config.errors import InputError
from hpu_attn.device.cuts import Cut
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.context import ContextEntry
from hpu_attn.engine.groups.accepted_states import AcceptedStates
from hpu_attn.engine.groups.base import (
    CachedLayer,
    CacheGroup,
    CacheSetup,
    GroupLayout,
    GroupPart,
    Layers,
    NextTokens,
    PassPlan,
)
from hpu_attn.engine.inputs import PassInputs
from hpu_attn.engine.options import Options
from hpu_attn.engine.programs import Graphs, geometric_sizes
from hpu_attn.ops.recurrent.kernel import RecurrentKernel
from hpu_attn.ops.recurrent.planning import (
    CHUNK_SIZE,
    ZERO_STATE,
    Runs,
    ScanIndex,
    ScanShape,
    StateDecodeShape,
    StateDraftsShape,
    StateIndex,
    StatePlan,
    StateShape,
    result_rows,
)
from hpu_attn.ops.recurrent.rules import Rule
from hpu_attn.ops.recurrent.states import Pending, StateCache, StateSize

# A padded scan has room for so many prompts. Each costs a state's read and write, used or not.
SCAN_RUNS = 4
# At a cut, a longer scan is several calls. Its graph grows with each chunk.
_MOST_CHUNKS = 32
_LEAST_CHUNKS = 2
_LEAST_ROWS = 4


@dataclass(frozen=True)
class StateSpec:
    """What a layer keeps of each running request."""

    size: StateSize
    conv_dtype: torch.dtype
    recurrent_dtype: torch.dtype

    @property
    def window(self) -> int:
        return self.size.conv_width

    @property
    def state_bytes(self) -> int:
        return self.size.state_bytes(self.conv_dtype, self.recurrent_dtype)

    def running_bytes(self, tokens_per_decode: int) -> int:
        """A request's state, and with speculation its `Pending`."""
        if tokens_per_decode == 1:
            return self.state_bytes
        inputs, *others = map(math.prod, self.size.pending_shapes(tokens_per_decode))
        return self.state_bytes + inputs * self.conv_dtype.itemsize + 4 * sum(others)


class StateInputs(NamedTuple, Generic[Array]):
    indices: tuple[StateIndex[Array], ...]  # one for each part of the pass, and none if it is cut
    result_rows: Array | None  # as the kernel takes them, unless the pass is cut


class StatePartInputs(NamedTuple, Generic[Array]):
    """One part of a cut pass."""

    part_index: StateIndex[Array]
    buffer_rows: Array  # each result's row in the `StateBuffers`


class StateMetadata(NamedTuple):
    """What the layers read during a pass."""

    inputs: StateInputs[Tensor]
    step_indices: Tensor  # as in `TokenInputs`


class StateBuffers(NamedTuple):
    """Tokens and their results pass through these at a cut. Their rows are as in `CutBuffers`."""

    inputs: Tensor
    gates: Tensor
    outputs: Tensor

    @classmethod
    def zeros(cls, rule: Rule, setup: CacheSetup) -> "StateBuffers":
        rows = setup.limits.max_num_batched_tokens + 2
        size = rule.size
        num_gates = size.heads * (2 if rule.has_delta_rule else 1)
        device = setup.options.device.torch_device
        with torch.inference_mode(False):
            return cls(
                inputs=torch.zeros(rows, size.channels, dtype=setup.dtype, device=device),
                gates=torch.zeros(rows, num_gates, dtype=torch.float32, device=device),
                outputs=torch.zeros(
                    rows, size.heads, size.value_size, dtype=setup.dtype, device=device
                ),
            )


class RecurrentGroup(CacheGroup[StateInputs[np.ndarray], StateInputs[Tensor]]):
    """All recurrent layers of a rank. Their parts are a decode of states, and a scan of prompts.

    A decode with drafts leaves its states as they are until `settle`.
    """

    reads_blocks = False
    part_types = (StateDecodeShape, StateDraftsShape, ScanShape)

    def __init__(self, layout: GroupLayout, setup: CacheSetup) -> None:
        super().__init__(layout, caches={})
        layers = list(recurrent_layers(setup.layers).values())
        self.cut_layers = layers
        for layer in layers:
            layer.attach(self.entry, setup)
        if setup.options.bucketing:
            _give_buffers(layers, setup)
        limits = setup.limits
        self._history = layers[0].rule.size.history
        self._chunk_size = _chunk_size(setup)
        self._max_num_seqs = limits.max_num_seqs
        self._scratch_row = setup.num_rows
        self._padding_row = limits.max_num_batched_tokens + 1  # of a part, in `StateBuffers`
        self._decode_parts = _decode_parts(limits)
        self._scan_parts = _scan_parts(limits, self._history, self._chunk_size)
        self._tokens_per_decode = limits.tokens_per_decode
        self._drafts_parts: list[StateDraftsShape] = []
        self._accepted = None
        self._unsettled = Runs.none()  # those of the step's part with drafts
        if setup.rejected is not None:
            sizes = [shape.rows for shape in self._decode_parts]
            self._drafts_parts = [StateDraftsShape(n, limits.tokens_per_decode) for n in sizes]
            states = [(layer.kernel, layer.cache) for layer in layers]
            sizes = sizes if setup.options.bucketing else []
            self._accepted = AcceptedStates(states, setup.rejected, self._scratch_row, sizes)

    @classmethod
    def create(cls, layouts: Sequence[GroupLayout], setup: CacheSetup) -> list["RecurrentGroup"]:
        if len(layouts) > 1:
            widths = [layout.window for layout in layouts]
            raise InputError(f"hpu_attn does not support convolutions of several widths: {widths}.")
        return [cls(layouts[0], setup)]

    def holds(self, batch: Batch, shape: PassShape) -> bool:
        decodes, prompts = _decodes_and_prompts(batch, rows=np.arange(len(batch.seq_lens)))
        decode = self._decode_in(shape)
        scan = self._scan_in(shape)
        if len(decodes.lengths) and not (decode and decode.holds(decodes)):
            return False
        return len(prompts.lengths) == 0 or bool(scan and scan.holds(prompts))

    def plan(self, batch: Batch, forward_pass: PassPlan) -> StateInputs[np.ndarray]:
        shape = forward_pass.shape
        if shape.is_cut:
            return StateInputs(indices=(), result_rows=None)
        decodes, prompts = _decodes_and_prompts(batch, forward_pass.rows)
        if forward_pass.is_bucketed:
            plans = self._plans_in_bucket(shape, decodes, prompts)
        else:
            plans = self._exact_plans(decodes, prompts)
        if isinstance(plans[0].shape, StateDraftsShape):
            self._unsettled = decodes
        pass_rows = _pass_rows(forward_pass.step_indices)
        return _inputs_of([_in_pass(plan, pass_rows) for plan in plans], shape.tokens)

    def idle_inputs(self, shape: PassShape) -> StateInputs[np.ndarray]:
        if shape.is_cut:
            return StateInputs(indices=(), result_rows=None)
        return _inputs_of(self._plans_in_bucket(shape, Runs.none(), Runs.none()), shape.tokens)

    def advance(
        self, inputs: StateInputs[np.ndarray], next_tokens: NextTokens
    ) -> StateInputs[np.ndarray]:
        return inputs  # The requests keep their rows.

    def settle(self, graphs: Graphs) -> None:
        if self._accepted and len(self._unsettled.lengths):
            self._accepted.run(self._unsettled, graphs)
        self._unsettled = Runs.none()

    def graphs(self) -> list[Graph]:
        return self._accepted.graphs() if self._accepted else []

    def for_layers(self, inputs: StateInputs[Tensor], whole: PassInputs[Tensor]) -> StateMetadata:
        return StateMetadata(inputs, whole.tokens.step_indices)

    def part_shapes(self, buckets: Buckets) -> list[StateShape]:
        if not buckets.cut:
            return []
        return [*self._decode_parts, *self._drafts_parts, *self._scan_parts]

    def plan_parts(self, batch: Batch, forward_pass: PassPlan) -> list[GroupPart]:
        decodes, prompts = _decodes_and_prompts(batch, forward_pass.rows)
        parts = []
        if decodes.lengths.max(initial=0) > 1:
            parts.append(self._least_part(self._drafts_parts, decodes))
            self._unsettled = decodes
        elif len(decodes.lengths):
            parts.append(self._least_part(self._decode_parts, decodes))
        for runs in self._scan_parts[-1].divide(prompts):
            parts.append(self._least_part(self._scan_parts, runs))
        return parts

    def idle_part(self, shape: StateShape) -> StatePartInputs[np.ndarray]:
        return self._part_inputs(shape, Runs.none())

    def _least_part(self, shapes: Sequence[StateShape], runs: Runs) -> GroupPart:
        shape = next(shape for shape in shapes if shape.holds(runs))
        return GroupPart(shape, self._part_inputs(shape, runs))

    def _part_inputs(self, shape: StateShape, runs: Runs) -> StatePartInputs[np.ndarray]:
        plan = shape.plan(runs, self._scratch_row)
        buffer_rows = np.where(plan.token_indices < 0, self._padding_row, plan.token_indices)
        return StatePartInputs(plan.part_index, buffer_rows)

    def _exact_plans(self, decodes: Runs, prompts: Runs) -> list[StatePlan]:
        plans = []
        if len(decodes.lengths):
            decode = _decode_shape(len(decodes.lengths), int(decodes.lengths.max()))
            plans.append(decode.plan(decodes, self._scratch_row))
        if len(prompts.lengths):
            scan = ScanShape.of(prompts, self._history, self._chunk_size)
            plans.append(scan.plan(prompts, self._scratch_row))
        return plans

    def _plans_in_bucket(self, shape: PassShape, decodes: Runs, prompts: Runs) -> list[StatePlan]:
        plans = []
        if decode := self._decode_in(shape):
            plans.append(decode.plan(decodes, self._scratch_row))
        if scan := self._scan_in(shape):
            plans.append(scan.plan(prompts, self._scratch_row))
        return plans

    def _decode_in(self, shape: PassShape) -> StateDecodeShape | StateDraftsShape | None:
        """The decode of states that a whole graph of this shape has."""
        if shape.decode is None:
            return None
        rows = min(shape.decode.rows, shape.tokens, self._max_num_seqs)
        return _decode_shape(rows, min(shape.decode.queries, self._tokens_per_decode))

    def _scan_in(self, shape: PassShape) -> ScanShape | None:
        """The scan that a whole graph of this shape has."""
        prompt = shape.prompt
        if prompt is None:
            return None
        runs = SCAN_RUNS
        if isinstance(prompt, PrefillShape) and not prompt.packed:
            runs = prompt.rows
        runs = min(runs, self._max_num_seqs)
        tokens = min(prompt.tokens, shape.tokens)
        return ScanShape.covering(tokens, runs, self._history, self._chunk_size)


class RecurrentLayer(CachedLayer[StateSpec]):
    """One layer's convolution and recurrence.

    Args:
        conv_dtype: that in which the convolution's last inputs are kept, as a rule the model's.
    """

    kind = RecurrentGroup
    buffers: StateBuffers  # where passes are padded to buckets

    def __init__(
        self, rule: Rule, conv_dtype: torch.dtype, recurrent_dtype: torch.dtype = torch.float32
    ) -> None:
        self.rule = rule
        self.state_spec = StateSpec(rule.size, conv_dtype, recurrent_dtype)

    def spec(self, options: Options, limits: Limits) -> StateSpec:
        return self.state_spec

    def attach(self, entry: ContextEntry[StateMetadata], setup: CacheSetup) -> None:
        device = setup.options.device
        spec = self.state_spec
        self.kernel = RecurrentKernel(self.rule, device)
        with torch.inference_mode(False):
            self.cache = StateCache.zeros(
                setup.num_rows + 1,
                spec.size,
                spec.conv_dtype,
                spec.recurrent_dtype,
                device.torch_device,
            )
            if setup.rejected is not None:
                queries = setup.limits.tokens_per_decode
                self.cache.pending = Pending.zeros(queries, spec.size, self.cache.conv)
        self.entry = entry
        self.cut = Cut(device.graphs.at_cut)

    def run(self, inputs: Tensor, gates: Tensor) -> Tensor:
        """Take [tokens, channels] and [tokens, gates], and give [tokens, heads, value_size]."""
        metadata = self.entry.read()
        indices = metadata.inputs.indices
        if not indices:
            return self._run_at_cut(inputs, gates, metadata.step_indices)
        return self.kernel.run(inputs, gates, self.cache, indices, metadata.inputs.result_rows)

    def run_part(self, arguments: StatePartInputs[Tensor]) -> None:
        """Advance the states of one part of a cut pass, whose tokens are in the buffers."""
        buffers = self.buffers
        output = self.kernel.run(buffers.inputs, buffers.gates, self.cache, [arguments.part_index])
        buffers.outputs.index_copy_(0, arguments.buffer_rows, output)

    def _run_at_cut(self, inputs: Tensor, gates: Tensor, step_indices: Tensor) -> Tensor:
        buffers = self.buffers
        buffers.inputs.index_copy_(0, step_indices, inputs.to(buffers.inputs.dtype))
        buffers.gates.index_copy_(0, step_indices, gates.float())
        self.cut.reach()
        return buffers.outputs.index_select(0, step_indices).to(inputs.dtype)


def recurrent_layers(layers: Layers) -> dict[str, RecurrentLayer]:
    return {name: layer for name, layer in layers.items() if isinstance(layer, RecurrentLayer)}


def _give_buffers(layers: Iterable[RecurrentLayer], setup: CacheSetup) -> None:
    by_form: dict[tuple[type[Rule], StateSize], StateBuffers] = {}
    for layer in layers:
        form = (type(layer.rule), layer.rule.size)
        if form not in by_form:
            by_form[form] = StateBuffers.zeros(layer.rule, setup)
        layer.buffers = by_form[form]


def _chunk_size(setup: CacheSetup) -> int:
    """With prefix caching no chunk may lie in two blocks.

    A NaN spoils the earlier tokens of its chunk too. In an earlier block they would be cached under
    a prefix without that NaN. A prompt's tokens pass a block's end only if they began at one.
    """
    if not setup.has_checkpoints:
        return CHUNK_SIZE
    return math.gcd(CHUNK_SIZE, setup.limits.block_size)


def _halvings(largest: int, least: int) -> list[int]:
    """Sizes in order up to `largest`, each about twice the one before, and none below `least`."""
    return [size for size in geometric_sizes(largest, 2) if size >= min(least, largest)]


def _decode_parts(limits: Limits) -> list[StateDecodeShape]:
    most_rows = min(limits.max_num_seqs, limits.max_num_batched_tokens)
    return [StateDecodeShape(rows) for rows in _halvings(most_rows, _LEAST_ROWS)]


def _scan_parts(limits: Limits, history: int, chunk_size: int) -> list[ScanShape]:
    most_runs = min(SCAN_RUNS, limits.max_num_seqs)
    in_a_step = ceil_div(limits.max_num_batched_tokens, chunk_size) + most_runs - 1
    return [
        ScanShape(chunks, min(chunks, most_runs), history, chunk_size)
        for chunks in _halvings(min(in_a_step, _MOST_CHUNKS), _LEAST_CHUNKS)
    ]


def _decode_shape(rows: int, queries: int) -> StateDecodeShape | StateDraftsShape:
    return StateDraftsShape(rows, queries) if queries > 1 else StateDecodeShape(rows)


def _decodes_and_prompts(batch: Batch, rows: Ints) -> tuple[Runs, Runs]:
    """Give one run for each request, whose tokens lie as in the step.

    A prompt of one token is scanned, so that no decode has to clear a state.
    """
    has_state = batch.context_lens > 0
    read_rows = np.where(has_state, rows, ZERO_STATE)
    runs = Runs(batch.token_starts, batch.query_lens, read_blocks=read_rows, write_blocks=rows)
    assert batch.num_drafts is not None
    is_decode = has_state & (batch.query_lens == 1 + batch.num_drafts)
    return runs.select(is_decode), runs.select(~is_decode)


def _pass_rows(step_indices: Ints) -> Ints:
    """Give the row of the pass in which each of the step's tokens lies."""
    rows = (step_indices >= 0).nonzero()[0]
    return rows[step_indices[rows].argsort()]


def _in_pass(plan: StatePlan, pass_rows: Ints) -> StatePlan:
    """Turn a plan over the step's tokens into one over the pass's, which may lie otherwise."""
    index = plan.part_index
    index = index._replace(tokens=pass_rows[index.tokens])
    if isinstance(index, ScanIndex):
        index = index._replace(history_tokens=pass_rows[index.history_tokens])
    token_indices = np.where(plan.token_indices < 0, -1, pass_rows[plan.token_indices])
    return StatePlan(plan.shape, index, token_indices)


def _inputs_of(plans: Sequence[StatePlan], num_tokens: int) -> StateInputs[np.ndarray]:
    indices = tuple(plan.part_index for plan in plans)
    return StateInputs(indices, result_rows(plans, num_tokens))
