"""Times the small programs that tell a device's rates. Each result is checked before it is timed.

Calls are queued as in serving, and the device is waited for only once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from hpu_attn.attention.cache.fp8 import quantise
from hpu_attn.cost.model_size import ExpertsSize, Weights
from hpu_attn.ops.experts import Products, unquantized_products
from hpu_attn.ops.fp8 import Fp8Weight, fp8_linear, rounded_by_row
from hpu_attn.ops.fp8_experts import Fp8Experts
from hpu_attn.tools.bench.cases import Case
from hpu_attn.tools.bench.harness import Harness, check_result
from hpu_attn.tools.bench.results import Timing
from hpu_attn.tools.bench.workload import Workload

LAUNCHES = 64  # that are queued for one timing
_TOLERANCE = 0.02  # of a relative error
_FP8_TOLERANCE = 0.15
_ROWS_CHECKED = 2
_INPUT_PEAK = 8.0  # above every number of a random input


@dataclass(frozen=True)
class ExpertLayer:
    """One layer of SwiGLU experts, which a card holds whole."""

    count: int
    top_k: int
    hidden: int
    inner: int
    dtype: torch.dtype
    fp8_max: float | None = None  # With it, the weights are in FP8.

    @property
    def size(self) -> ExpertsSize:
        parameters = 3 * self.hidden * self.inner
        expert = Weights(
            parameters=parameters,
            stored_bytes=parameters * (1 if self.fp8_max else self.dtype.itemsize),
            in_fp8=bool(self.fp8_max),
            activation_bytes=(2 * self.hidden + 3 * self.inner) * self.dtype.itemsize,
        )
        return ExpertsSize(1, self.count, self.count, self.top_k, expert)

    def __str__(self) -> str:
        return f"{self.count} experts of {self.hidden} x {self.inner}, top {self.top_k}"


def time_launch(harness: Harness) -> Timing:
    """Time one graph whose only work is a product of two small matrices."""
    left = _random(16, 16).to(harness.device.torch_device)
    run = harness.as_served(lambda: left @ left)
    on_host = left.cpu().double()
    check_result("A small product", run(), on_host @ on_host, _TOLERANCE)
    return harness.race({"launch": run}, queued=LAUNCHES)["launch"]


def time_products(
    harness: Harness,
    row_counts: Sequence[int],
    width: int,
    dtype: torch.dtype,
    fp8_max: float | None = None,
) -> list[Timing]:
    """Time so many rows by a square matrix. With `fp8_max` both are in FP8."""
    where = harness.device.torch_device
    weight = (_random(width, width) * width**-0.5).to(dtype)
    multiply, narrow = _product_by(weight, where, fp8_max)
    rivals = {}
    for count in row_counts:
        rows = _random(count, width, seed=1).to(dtype)
        uploaded = narrow(rows).to(where)
        run = harness.as_served(lambda uploaded=uploaded: multiply(uploaded))  # type: ignore[misc]
        expected = linear(rows[-_ROWS_CHECKED:].double(), weight.double())
        tolerance = _FP8_TOLERANCE if fp8_max else _TOLERANCE
        check_result(f"A product of {count} rows", run()[-_ROWS_CHECKED:], expected, tolerance)
        rivals[str(count)] = run
    return list(harness.race(rivals, queued=harness.queue_length).values())


def time_prefill(harness: Harness, case: Case) -> Timing:
    """Time a chunk's attention by the kernel that serves on this device."""
    workload = Workload(case, harness.device.torch_device)
    rivals = workload.verified(harness, {"prefill": workload.paged(harness.kernels[0])})
    return harness.race(rivals, queued=harness.queue_length)["prefill"]


def time_experts(harness: Harness, layer: ExpertLayer, tokens: int, calls: int) -> Timing:
    """Time a graph of so many `calls` of the experts' operator."""
    where = harness.device.torch_device
    gate_up = (_random(layer.count, 2 * layer.inner, layer.hidden) * layer.hidden**-0.5).to(
        layer.dtype
    )
    down = (_random(layer.count, layer.hidden, layer.inner) * layer.inner**-0.5).to(layer.dtype)
    products = _expert_products(gate_up, down, where, layer.fp8_max)
    hidden = _random(calls, tokens, layer.hidden, seed=1).to(layer.dtype)
    ids = _random(tokens, layer.count, seed=2).topk(layer.top_k).indices
    shares = torch.full(ids.shape, 1 / layer.top_k, dtype=layer.dtype)
    inputs = [rows.to(where, copy=True) for rows in hidden]
    choices = (ids.to(where), shares.to(where))
    run = harness.as_served(lambda: torch.cat([products(rows, *choices) for rows in inputs]))

    expected = torch.zeros(layer.hidden, dtype=torch.float64)
    for expert in ids[-1]:
        gate, up = linear(hidden[-1, -1].double(), gate_up[expert].double()).chunk(2)
        expected += linear(silu(gate) * up, down[expert].double()) / layer.top_k
    tolerance = _FP8_TOLERANCE if layer.fp8_max else _TOLERANCE
    check_result("The experts' operator", run()[-1], expected, tolerance)
    return harness.race({"experts": run}, queued=harness.queue_length)["experts"]


def _product_by(
    weight: Tensor, where: torch.device, fp8_max: float | None
) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """Return the product on the device, and what rounds its rows on the host beforehand."""
    if fp8_max is None:
        uploaded = weight.to(where)
        return lambda rows: linear(rows, uploaded), lambda rows: rows
    in_fp8 = _uploaded_in_fp8(weight, where, fp8_max)
    scale = torch.tensor(_INPUT_PEAK / fp8_max)
    uploaded_scale = scale.to(where)
    return (
        lambda rows: fp8_linear(rows, in_fp8, uploaded_scale, fp8_max, weight.dtype),
        lambda rows: quantise(rows, scale, fp8_max),
    )


def _expert_products(
    gate_up: Tensor, down: Tensor, where: torch.device, fp8_max: float | None
) -> Products:
    if fp8_max is None:
        return unquantized_products(gate_up.to(where), down.to(where), first=0)
    experts = Fp8Experts(
        gate_up=_uploaded_in_fp8(gate_up, where, fp8_max),
        down=_uploaded_in_fp8(down, where, fp8_max),
        input_scale=None,
        inner_scales=None,
        maximum=fp8_max,
        first=0,
    )
    return experts.products()


def _uploaded_in_fp8(weight: Tensor, where: torch.device, fp8_max: float) -> Fp8Weight:
    rounded = rounded_by_row(weight, fp8_max)
    return Fp8Weight(rounded.values.to(where), rounded.scale.to(where))


def _random(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
