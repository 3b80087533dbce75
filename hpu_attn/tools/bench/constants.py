"""Works out the constants of the model of a card's time from what the probes take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from hpu_attn.attention.planning.step_time import prefill_pairs
from hpu_attn.config.profiles import Profile
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B, ModelSize
from hpu_attn.tools.bench import probes
from hpu_attn.tools.bench.cases import Case
from hpu_attn.tools.bench.estimate import layer_time
from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.probes import ExpertLayer

_EXPERT_CALLS = 8  # in one graph, so that its launch does not hide them
_REPEATS_FOR_NOISE = 5
_TOO_NOISY = "the timings are too noisy"


class Measured(NamedTuple):
    value: float
    method: str


Figures = dict[str, Measured]  # by the profile's key


class NotMeasured(Exception):
    """This device or this run cannot tell the figure. That is no fault."""


@dataclass(frozen=True)
class _Sizes:
    """They are large enough for the arithmetic, not memory or launches, to set the time."""

    width: int  # of the square matrix
    rows: int  # of the largest product
    tile_rows: int  # a multiple of any tile
    queries: int
    context: int
    expert_hidden: int
    expert_tokens: int


_ON_A_CARD = _Sizes(
    width=8192,
    rows=4096,
    tile_rows=1024,
    queries=2048,
    context=8192,
    expert_hidden=2048,
    expert_tokens=2048,
)
_ON_THE_CPU = _Sizes(
    width=2048,
    rows=1024,
    tile_rows=256,
    queries=256,
    context=2048,
    expert_hidden=1024,
    expert_tokens=512,
)
_QUICK = _Sizes(
    width=128, rows=32, tile_rows=16, queries=128, context=128, expert_hidden=128, expert_tokens=16
)


@dataclass(frozen=True)
class Constants:
    """Each method measures some figures. It gets the profile with those that were measured before.

    Args:
        dtype: that of the weights and the cache.
        all_reduces: the seconds between two ranks by the number of bytes, or why there are none.
    """

    harness: Harness
    dtype: str
    all_reduces: Mapping[int, float] | Exception

    def in_order(self) -> dict[tuple[str, ...], Callable[[Profile], Figures]]:
        """List the methods, by the keys that each one measures."""
        return {
            ("launch_us",): self.launch,
            ("matrix_tflops",): self.matrix_rate,
            ("fp8_tflops",): self.fp8_rate,
            ("tile_tokens",): self.tile,
            ("attention_tflops",): self.attention_rate,
            ("collective_us", "link_gb_s"): self.collective,
            ("experts_us",): self.experts_call,
            ("fp8_experts_us",): self.fp8_experts_call,
            ("expert_passes",): self.expert_passes,
        }

    def launch(self, profile: Profile) -> Figures:
        microseconds = 1000 * probes.time_launch(self.harness).median
        method = f"one of {probes.LAUNCHES} queued calls of a product of 16 x 16"
        return {"launch_us": Measured(_rounded(microseconds), method)}

    def matrix_rate(self, profile: Profile) -> Figures:
        return {"matrix_tflops": self._rate_of_product(None)}

    def fp8_rate(self, profile: Profile) -> Figures:
        return {"fp8_tflops": self._rate_of_product(self._fp8_max(profile))}

    def tile(self, profile: Profile) -> Figures:
        """One more row after a whole number of tiles takes as long as one more tile."""
        if self.harness.repeats < _REPEATS_FOR_NOISE:
            raise NotMeasured(f"telling a tile from noise takes --repeats {_REPEATS_FOR_NOISE}")
        rows = self._sizes.tile_rows
        counts = (rows, rows + 1, 2 * rows)
        whole, one_more, twice = probes.time_products(
            self.harness, counts, self._sizes.width, self._torch_dtype
        )
        per_row = (twice.median - whole.median) / rows
        if per_row <= 0:
            raise NotMeasured(_TOO_NOISY)
        step = (one_more.median - whole.median) / per_row
        noise = (whole.high - whole.low + one_more.high - one_more.low) / 2 / per_row
        least_step = rows / 16  # A smaller one is within what any two products differ by.
        method = f"row {rows + 1} of a product takes as long as {step:.0f} ± {noise:.0f} others"
        if step > max(least_step, 2 * noise):
            return {"tile_tokens": Measured(2 ** round(math.log2(step)), method)}
        if noise > least_step:
            raise NotMeasured(_TOO_NOISY)
        return {"tile_tokens": Measured(1, f"{method}, which shows no tile")}

    def attention_rate(self, profile: Profile) -> Figures:
        queries = self._sizes.queries
        context = self._sizes.context
        case = Case(dtype=self.dtype, batch=1, context=context + queries, queries=queries)
        seconds = probes.time_prefill(self.harness, case).median / 1000
        # The model prices the passes over the queries apart.
        seconds -= layer_time(case, profile, has_fused_sdpa=True).widest.around_tiles(queries)
        if seconds <= 0:
            raise NotMeasured("attention took less than its bytes do at the measured bandwidth")
        layer = case.layer
        multiplications = prefill_pairs(1, queries, context) * layer.heads * 2 * layer.head_size
        method = (
            f"{queries} queries after {context} tokens, at {layer.head_counts} heads in "
            f"{self.dtype}, by the {self.harness.kernels[0]} kernel"
        )
        return {"attention_tflops": Measured(_tflops(multiplications, seconds), method)}

    def collective(self, profile: Profile) -> Figures:
        """Between two ranks, a link carries as many bytes in each direction as are summed."""
        if isinstance(self.all_reduces, Exception):
            raise self.all_reduces
        few = min(self.all_reduces)
        many = max(self.all_reduces)
        seconds_per_byte = (self.all_reduces[many] - self.all_reduces[few]) / (many - few)
        if seconds_per_byte <= 0:
            raise NotMeasured(_TOO_NOISY)
        latency = max(0.0, self.all_reduces[few] - few * seconds_per_byte)
        method = f"a line through all-reduces of {few >> 10} and {many >> 10} KiB on two ranks"
        return {
            "collective_us": Measured(_rounded(latency * 1e6), method),
            "link_gb_s": Measured(_rounded(1e-9 / seconds_per_byte), method),
        }

    def experts_call(self, profile: Profile) -> Figures:
        return {"experts_us": self._call_of_experts(profile, None)}

    def fp8_experts_call(self, profile: Profile) -> Figures:
        return {"fp8_experts_us": self._call_of_experts(profile, self._fp8_max(profile))}

    def expert_passes(self, profile: Profile) -> Figures:
        """They account for what a prompt's experts take beyond their products and the call."""
        self._check_has_experts()
        if self.harness.device.ops.hpu is None:
            raise NotMeasured("on a CPU an expert reads only the tokens that chose it")
        hidden = self._sizes.expert_hidden
        tokens = self._sizes.expert_tokens
        layer = ExpertLayer(32, 4, hidden, hidden // 4, self._torch_dtype)
        seconds = probes.time_experts(self.harness, layer, tokens, calls=1).median / 1000
        without = _experts_time(replace(profile, expert_passes=0), layer, tokens)
        one_pass = _experts_time(replace(profile, expert_passes=1), layer, tokens) - without
        passes = max(0.0, (seconds - without) / one_pass)
        method = f"{tokens} tokens on {layer}, beyond the time of their products"
        return {"expert_passes": Measured(_rounded(passes), method)}

    @property
    def _sizes(self) -> _Sizes:
        if self.harness.quick:
            return _QUICK
        return _ON_THE_CPU if self.harness.on_cpu else _ON_A_CARD

    @property
    def _torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def _fp8_max(self, profile: Profile) -> float:
        if profile.fp8_max is None or self.harness.device.ops.hpu is None:
            raise NotMeasured("this device does not multiply in FP8")
        return profile.fp8_max

    def _check_has_experts(self) -> None:
        if self.harness.device.runtime.profile_name() == "gaudi1":
            raise NotMeasured("a Gaudi 1 has no operator for experts")

    def _rate_of_product(self, fp8_max: float | None) -> Measured:
        rows = self._sizes.rows
        width = self._sizes.width
        [timing] = probes.time_products(self.harness, [rows], width, self._torch_dtype, fp8_max)
        method = (
            f"{rows} rows by a matrix of {width} x {width} in {'FP8' if fp8_max else self.dtype}"
        )
        return Measured(_tflops(rows * width * width, timing.median / 1000), method)

    def _call_of_experts(self, profile: Profile, fp8_max: float | None) -> Measured:
        """The experts are so small that nearly all the time is that of the call."""
        self._check_has_experts()
        layer = ExpertLayer(32, 4, 256, 128, self._torch_dtype, fp8_max)
        timing = probes.time_experts(self.harness, layer, 1, _EXPERT_CALLS)
        free_call = replace(profile, experts_us=0, fp8_experts_us=0, expert_passes=0)
        seconds = timing.median / 1000 / _EXPERT_CALLS - _experts_time(free_call, layer, 1)
        method = f"one token on {layer}, beyond the time of their products"
        return Measured(_rounded(max(0.0, seconds) * 1e6), method)


def _experts_time(profile: Profile, layer: ExpertLayer, tokens: int) -> float:
    """Return the model's seconds for these experts alone."""
    model = ModelSize(
        LLAMA_3_8B.attention,
        layers=1,
        experts=layer.size,
        hidden_bytes=layer.hidden * layer.dtype.itemsize,
    )
    return float(CardTime(replace(profile, launch_us=0), model).outside_attention(tokens))


def _tflops(multiplications: float, seconds: float) -> float:
    return _rounded(2 * multiplications / seconds / 1e12)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
