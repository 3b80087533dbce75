"""Runs the kernels on the device, directly and from graphs, against the oracle on the host."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from hpu_attn.cache.layout import FP8, CacheLayout
from hpu_attn.cache.storage import KVCache
from hpu_attn.device.base import Device
from hpu_attn.graphs.static_inputs import StaticInputs
from hpu_attn.kernels.arithmetic import Arithmetic, arithmetic_for
from hpu_attn.kernels.kernel import Kernel, Part
from hpu_attn.kernels.precision import precision_in_use
from hpu_attn.kernels.scoring import Scoring
from hpu_attn.planning.planner import Planner
from hpu_attn.planning.tables import read_batch
from hpu_attn.profiles import Profile
from hpu_attn.reference import dense_attention
from hpu_attn.settings import Precision

_HEADS, _KV_HEADS, _HEAD_SIZE, _BLOCK_SIZE, _BLOCKS = 8, 2, 64, 128, 8
# Out of order, with holes, a shared first block and partial last blocks.
_TABLES, _LENGTHS = [[3, 0], [3, 6, 1], [4]], [130, 300, 40]
_PROMPT_QUERIES = [9, 20, 40]  # two chunks after cached tokens, and a whole prompt
_TOLERANCE = 0.04  # A few roundings to bfloat16 of an output near 2.
_FP8_TOLERANCE = 0.2  # where the queries and weights are rounded to FP8 too
_LARGE_LOGIT = 512  # There bfloat16 has steps of 4.
_STEPS = ("gather", "contiguous", "prefill")


class CheckFailure(Exception):
    """The device gave a wrong result."""


def self_checks(
    device: Device, profile: Profile, kernel: str, asked: Precision, graphs: bool
) -> Iterator[tuple[str, Callable[[], str]]]:
    """Each check's name, and a function that says what it saw or else raises."""
    arithmetic = arithmetic_for(device, precision_in_use(device, asked, graphs))
    for step in _STEPS:
        trial = partial(_Trial, device, profile, kernel, arithmetic, step)
        yield step, partial(_directly, trial)
        yield f"{step}, beside NaN", partial(_directly, trial, spoil_last=True)
        if profile.fp8_max is not None:
            yield f"{step}, FP8 cache", partial(_directly, partial(trial, FP8))
        yield f"{step}, graph replay", partial(_from_a_graph, trial)
    if device.ops.hpu is not None:
        float32_logits = partial(_try_float32_logits, device, profile, kernel, asked, graphs)
        yield "VLLM_FP32_SOFTMAX", float32_logits
    yield "host fallbacks", partial(_no_fallbacks, device)


class _Trial:
    """A cache write and one step of attention, over static buffers."""

    def __init__(
        self,
        device: Device,
        profile: Profile,
        kernel: str,
        arithmetic: Arithmetic,
        step: str,
        stored: torch.dtype = torch.bfloat16,
    ) -> None:
        self.device, self._stored = device, stored
        where = device.torch_device
        layout = CacheLayout(_BLOCKS, _BLOCK_SIZE, _KV_HEADS, _HEAD_SIZE, stored, where)
        self._cache = KVCache(layout, profile=profile)
        self._counts = _PROMPT_QUERIES if step == "prefill" else [1] * len(_LENGTHS)
        batch = read_batch(_TABLES, _LENGTHS, self._counts, _BLOCKS, _BLOCK_SIZE)
        self._plans = Planner(profile, step == "contiguous", None).plan(batch).parts
        self._indices = StaticInputs([plan.shape.idle_index() for plan in self._plans], where)
        self._slots = torch.arange(layout.num_slots).to(where)
        zeros = partial(torch.zeros, dtype=torch.bfloat16, device=where)
        self._query, self._output = (zeros(sum(self._counts), _HEADS, _HEAD_SIZE) for _ in range(2))
        self._key, self._value = (zeros(layout.num_slots, _KV_HEADS, _HEAD_SIZE) for _ in range(2))
        self._kernel = Kernel(kernel, layout, _HEADS, Scoring(_HEAD_SIZE**-0.5), arithmetic)
        in_fp8 = step != "prefill" and arithmetic.multiplies_in_fp8(torch.bfloat16, stored)
        self._tolerance = _FP8_TOLERANCE if in_fp8 else _TOLERANCE

    def program(self) -> None:
        self._cache.store(self._key, self._value, self._slots)
        parts = [Part(x.shape, self._indices.tensors[i], {}) for i, x in enumerate(self._plans)]
        self._output.copy_(self._kernel.run(self._query, self._cache, parts))

    def error(
        self,
        run: Callable[[], None],
        seed: int,
        spoil_last: bool = False,
        large_logits: bool = False,
    ) -> float:
        """Load fresh inputs, `run`, and compare. A spoilt sequence is left out of the result."""
        generator = torch.Generator().manual_seed(seed)
        query = torch.randn(self._query.shape, generator=generator).bfloat16()
        content = torch.randn(2, *self._key.shape, generator=generator).to(self._stored).bfloat16()
        if large_logits:  # As by Qwen2's biases: one channel adds the same to every logit.
            query[..., 0] = content[0, ..., 0] = math.sqrt(_LARGE_LOGIT * math.sqrt(_HEAD_SIZE))
        slots = [_slots(table, length) for table, length in zip(_TABLES, _LENGTHS, strict=True)]
        compared = list(zip(query.split(self._counts), slots, strict=True))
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
        self.device.runtime.synchronize()
        expected = torch.cat([dense_attention(rows, *content[:, own]) for rows, own in compared])
        error = float((self._output.cpu()[: len(expected)].double() - expected).abs().max())
        if not error <= self._tolerance:
            raise CheckFailure(f"the error is {error:.2g}, where {self._tolerance} is allowed")
        return error


def _slots(table: list[int], length: int) -> Tensor:
    positions = torch.arange(length)
    return torch.tensor(table)[positions // _BLOCK_SIZE] * _BLOCK_SIZE + positions % _BLOCK_SIZE


def _directly(make: Callable[[], _Trial], spoil_last: bool = False) -> str:
    trial = make()
    return f"error {trial.error(trial.program, 0, spoil_last):.1e}"


def _from_a_graph(make: Callable[[], _Trial]) -> str:
    trial = make()
    replay = trial.device.graphs.capture(trial.program)
    first, compiled = trial.error(replay, seed=1), trial.device.graphs.compilations()
    # A compiler may drop the arithmetic that keeps NaN in its place, so that is tried here too.
    second = trial.error(replay, seed=2, spoil_last=True)
    if late := trial.device.graphs.compilations() - compiled:
        raise CheckFailure(f"a replay caused {late} more compilations")
    return f"error {max(first, second):.1e}"


def _try_float32_logits(
    device: Device, profile: Profile, kernel: str, asked: Precision, graphs: bool
) -> str:
    """Decode as Qwen2 would be served, on logits that bfloat16 cannot tell apart."""
    level = precision_in_use(device, max(asked, Precision.FLOAT32), graphs)
    arithmetic = arithmetic_for(device, level)
    trial = _Trial(device, profile, kernel, arithmetic, "gather")
    run = device.graphs.capture(trial.program) if graphs else trial.program
    error = trial.error(run, seed=3, large_logits=True)
    mode = f"under {device.graphs.name}" if graphs else "without graphs"
    if asked == Precision.EXACT:
        how = "HPU_ATTN_EXACT_LOGITS asks for the exact level"
    elif level == Precision.EXACT:
        how = f"the cheap form's logits are rounded {mode}, so the exact level takes its place"
    else:
        how = f"the cheap form's logits stay in float32 {mode}"
    return f"error {error:.1e} at logits near {_LARGE_LOGIT}; {how}"


def _no_fallbacks(device: Device) -> str:
    if fallen := device.runtime.host_fallbacks():
        listed = ", ".join(f"{name} ({count} times)" for name, count in sorted(fallen.items()))
        raise CheckFailure(f"these ran on the host: {listed}")
    return "none"
