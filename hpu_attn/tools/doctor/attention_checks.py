"""Runs the kernels on the device, directly and from graphs, against the oracle on the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.arithmetic import arithmetic_for
from hpu_attn.attention.kernels.kernel import Kernel, Part
from hpu_attn.attention.kernels.precision import precision_in_use
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.planning.batch import Batch, Chunks
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.planner import PartPlan, Planner
from hpu_attn.attention.planning.prefill import PrefillPlan, PrefillShape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.attention.planning.tables import read_batch
from hpu_attn.attention.reference import dense_attention
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Precision
from hpu_attn.device.graph_backend import Program
from hpu_attn.device.graphs.static_inputs import StaticInputs
from hpu_attn.tools.doctor.trials import FP8_TOLERANCE, TOLERANCE, CheckFailure, Mode, checked_error

_HEADS = 8
_KV_HEADS = 2
_HEAD_SIZE = 64
_BLOCK_SIZE = 128
_BLOCKS = 8
# Out of order, with holes, a shared first block and partial last blocks.
_TABLES = [[3, 0], [3, 6, 1], [4]]
_LENGTHS = [130, 300, 40]
_LARGE_LOGIT = 512  # There bfloat16 has steps of 4.


def _gathered(batch: Batch, time: StepTime) -> list[PartPlan]:
    return Planner(time, contiguous=False).plan(batch).parts


def _sliced(batch: Batch, time: StepTime) -> list[PartPlan]:
    return Planner(time, contiguous=True).plan(batch).parts


def _sharing(batch: Batch, time: StepTime) -> list[PartPlan]:
    """The planner would not find so small a prefix worth sharing."""
    entries = Entries(batch, _whole(batch)).share_most_read(max_blocks=1, min_readers=2)
    return [entries.plan(entries.exact_shape(contiguous=False))]


def _in_one_bucket(batch: Batch, time: StepTime) -> list[PartPlan]:
    """All the context of the last row is padding."""
    shape = PrefillShape(len(_LENGTHS), int(batch.query_lens.max()), 3 * _BLOCK_SIZE)
    return [PrefillPlan.of(batch, _whole(batch), shape)]


def _whole(batch: Batch) -> Chunks:
    return Chunks.of(batch, np.arange(len(_LENGTHS)))


def _lift_every_logit(query: Tensor, keys: Tensor) -> None:
    """As by Qwen2's biases, one channel adds the same to every logit."""
    query[..., 0] = keys[..., 0] = math.sqrt(_LARGE_LOGIT * math.sqrt(_HEAD_SIZE))


def _lift_a_few_logits(query: Tensor, keys: Tensor) -> None:
    """One channel adds 20, 30 and 40 to the logits of three keys in each sequence."""
    query[..., 0] = math.sqrt(_HEAD_SIZE)
    keys[..., 0] = 0
    for table in _TABLES:
        for slot, lift in ((3, 20), (11, 30), (17, 40)):
            keys[table[0] * _BLOCK_SIZE + slot, :, 0] = lift


@dataclass(frozen=True)
class Scene:
    """A step of attention over the three sequences."""

    query_lens: tuple[int, ...] = (1, 1, 1)
    plan: Callable[[Batch, StepTime], list[PartPlan]] = _gathered
    has_sinks: bool = False
    edit: Callable[[Tensor, Tensor], None] | None = None  # changes the random queries and keys


_PROMPTS = (9, 20, 40)  # two chunks after cached tokens, and a whole prompt
PATHS = {"gather": Scene(), "contiguous": Scene(plan=_sliced), "prefill": Scene(_PROMPTS)}
# The first two rest on the values of FusedSDPA's maxima and sums, and not only on their ratios.
SPECIAL_CASES = {
    "shared blocks": Scene(plan=_sharing),
    "sinks": Scene((1, 20, 40), has_sinks=True),
    "hidden piece of a prompt": Scene((40, 40, 40), _in_one_bucket),
    "dominant keys": Scene(_PROMPTS, edit=_lift_a_few_logits),
}


@dataclass(frozen=True)
class AttentionChecks:
    """Each method says what it saw, or else raises."""

    mode: Mode
    profile: Profile
    kernel: str
    asked: Precision

    def directly(
        self, scene: Scene, spoil_last: bool = False, stored: torch.dtype = torch.bfloat16
    ) -> str:
        trial = _Trial(self, scene, self.asked, stored)
        return f"error {trial.error(trial.program, 0, spoil_last):.1e}"

    def as_served(self, scene: Scene) -> str:
        trial = _Trial(self, scene, self.asked)
        return f"error {trial.error(self.mode.prepare(trial.program), seed=4):.1e}"

    def from_a_graph(self, scene: Scene) -> str:
        trial = _Trial(self, scene, self.asked)
        graphs = self.mode.device.graphs
        replay = graphs.capture(trial.program)
        first = trial.error(replay, seed=1)
        compiled = graphs.compilations()
        # A compiler may drop the arithmetic that keeps NaN in its place, so that is tried here too.
        second = trial.error(replay, seed=2, spoil_last=True)
        if late := graphs.compilations() - compiled:
            raise CheckFailure(f"a replay caused {late} more compilations")
        return f"error {max(first, second):.1e}"

    def float32_logits(self) -> str:
        """Decode as Qwen2 would be served, on logits that bfloat16 cannot tell apart."""
        trial = _Trial(self, Scene(edit=_lift_every_logit), max(self.asked, Precision.FLOAT32))
        error = trial.error(self.mode.prepare(trial.program), seed=3)
        mode = f"under {self.mode.device.graphs.name}" if self.mode.graphs else "without graphs"
        if self.asked == Precision.EXACT:
            how = "HPU_ATTN_EXACT_LOGITS asks for the exact level"
        elif trial.level == Precision.EXACT:
            how = f"the cheap form's logits are rounded {mode}, so the exact level takes its place"
        else:
            how = f"the cheap form's logits stay in float32 {mode}"
        return f"error {error:.1e} at logits near {_LARGE_LOGIT}; {how}"


class _Trial:
    """A cache write and one step of attention, over static buffers."""

    def __init__(
        self,
        checks: AttentionChecks,
        scene: Scene,
        asked: Precision,
        stored: torch.dtype = torch.bfloat16,
    ) -> None:
        self._device = checks.mode.device
        self._scene = scene
        self._stored = stored
        where = self._device.torch_device
        layout = CacheLayout(_BLOCKS, _BLOCK_SIZE, _KV_HEADS, _HEAD_SIZE, stored, where)
        self._cache = KVCache(layout, profile=checks.profile)
        self._slots = torch.arange(layout.num_slots).to(where)

        def zeros(tokens: int, heads: int) -> Tensor:
            return torch.zeros(tokens, heads, _HEAD_SIZE, dtype=torch.bfloat16, device=where)

        self._query = zeros(sum(scene.query_lens), _HEADS)
        self._output = zeros(sum(scene.query_lens), _HEADS)
        self._key = zeros(layout.num_slots, _KV_HEADS)
        self._value = zeros(layout.num_slots, _KV_HEADS)
        # These weigh about as much as all the keys together, so an error in either shows.
        self._sinks = torch.linspace(3, 6, _HEADS) if scene.has_sinks else None
        scoring = Scoring.checked(_HEADS, where, scale=_HEAD_SIZE**-0.5, sinks=self._sinks)
        self.level = precision_in_use(self._device, asked, checks.mode.graphs)
        arithmetic = arithmetic_for(self._device, self.level)
        self._kernel = Kernel(checks.kernel, layout, _HEADS, scoring, arithmetic)
        batch = read_batch(_TABLES, _LENGTHS, scene.query_lens, _BLOCKS, _BLOCK_SIZE)
        time = StepTime.of_attention(checks.profile, self._kernel.size, _BLOCK_SIZE)
        self._plans = scene.plan(batch, time)
        self._indices = StaticInputs([plan.shape.idle_index() for plan in self._plans], where)
        decodes = 1 in scene.query_lens
        in_fp8 = decodes and arithmetic.multiplies_in_fp8(torch.bfloat16, stored)
        self._tolerance = FP8_TOLERANCE if in_fp8 else TOLERANCE

    def program(self) -> None:
        self._cache.store(self._key, self._value, self._slots)
        parts = [Part(x.shape, self._indices.tensors[i], {}) for i, x in enumerate(self._plans)]
        self._output.copy_(self._kernel.run(self._query, self._cache, parts))

    def error(self, run: Program, seed: int, spoil_last: bool = False) -> float:
        """Load fresh inputs, `run`, and compare. A spoilt sequence is left out of the result."""
        generator = torch.Generator().manual_seed(seed)
        query = torch.randn(self._query.shape, generator=generator).bfloat16()
        content = torch.randn(2, *self._key.shape, generator=generator).to(self._stored).bfloat16()
        if self._scene.edit:
            self._scene.edit(query, content[0])
        slots = [_slots(table, length) for table, length in zip(_TABLES, _LENGTHS, strict=True)]
        compared = list(zip(query.split(self._scene.query_lens), slots, strict=True))
        if spoil_last:  # And with it every stale tail and free block.
            del compared[-1]
            spoilt = torch.ones(content.shape[1], dtype=torch.bool)
            spoilt[torch.cat(slots[:-1])] = False
            content[:, spoilt] = math.nan
        self._key.copy_(content[0])
        self._value.copy_(content[1])
        self._query.copy_(query)
        self._indices.load([plan.index for plan in self._plans])
        self._output.fill_(math.nan)
        run()
        self._device.runtime.synchronize()
        expected = torch.cat(
            [dense_attention(rows, *content[:, seen], sinks=self._sinks) for rows, seen in compared]
        )
        return checked_error(self._output.cpu()[: len(expected)], expected, self._tolerance)


def _slots(table: list[int], length: int) -> Tensor:
    positions = torch.arange(length)
    return torch.tensor(table)[positions // _BLOCK_SIZE] * _BLOCK_SIZE + positions % _BLOCK_SIZE
