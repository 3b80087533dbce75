"""Gated experts with FP8 weights. A Gaudi gathers them or calls Habana's operator."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hpu_attn.cost.expert_gathering import most_gathered_tokens
from hpu_attn.device.custom_ops import define_operator
from hpu_attn.device.hpu_layers import has_fused_layers, hpu_ops
from hpu_attn.ops.biased_experts import ALPHA, LIMIT, clamped_swiglu
from hpu_attn.ops.experts import Products, sum_of_chosen
from hpu_attn.ops.fp8 import Fp8Weight, fp8_linear, row_scales, to_fp8
from hpu_attn.ops.gating import gated


@dataclass(frozen=True, eq=False)
class Fp8Experts:
    """A rank's experts, from id `first` on. The inputs' scales are None if they are dynamic."""

    gate_up: Fp8Weight  # [experts, 2 * inner, hidden]
    down: Fp8Weight  # [experts, hidden, inner]
    input_scale: Tensor | None  # one number, since each token is rounded once for all its experts
    inner_scales: Tensor | None  # [experts]
    maximum: float | None  # as for `fp8_linear`
    first: int
    activation: str = "silu"  # as for `gated`
    biases: tuple[Tensor, Tensor] | None = None  # see `biased_fp8_products`

    def products(self) -> Products:
        return _OnGaudi(self) if has_fused_layers(self.down.values.device) else self._portable

    def _portable(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        scales = self.input_scale, self.inner_scales
        return _EXPERTS(
            x,
            ids - self.first,
            weights,
            *self.gate_up,
            *self.down,
            *scales,
            self.maximum,
            self.activation,
            *(self.biases or (None, None)),
        )


def biased_fp8_products(
    gate_up: Fp8Weight, down: Fp8Weight, first: int, biases: tuple[Tensor, Tensor], maximum: float
) -> Products:
    """gpt-oss's experts, whose gate and up rows alternate. A Gaudi takes only bfloat16 for them.

    Habana's operator needs a static scale between the products. The activation's limits give one.
    """
    inner_scales = torch.full_like(down.scale[:, 0], LIMIT * (LIMIT + 1) / maximum)
    return Fp8Experts(gate_up, down, None, inner_scales, maximum, first, biases=biases).products()


class _OnGaudi:
    def __init__(self, experts: Fp8Experts) -> None:
        self._experts = experts
        self._input_scale = experts.input_scale
        self._maximum = experts.maximum
        self._width = experts.down.block_width
        # The operator takes a tensor for each expert. Within a graph, these views could be copies.
        self._lists = {
            "w12": experts.gate_up.values.unbind(),
            "w3": experts.down.values.unbind(),
            "d_scale_w12": experts.gate_up.scale.unbind(),
            "d_scale_w3": experts.down.scale.unbind(),
        }
        if experts.inner_scales is not None:
            self._lists["d_scale_intermediate_hidden_states"] = experts.inner_scales.unbind()
        self._fixed: dict[str, Any] = {"permuted_weights": True}
        if experts.biases:
            self._lists["w12_bias"] = experts.biases[0].unbind()
            self._lists["w3_bias"] = experts.biases[1].unbind()
            self._fixed |= {"alpha": ALPHA, "limit": LIMIT}
        else:
            self._fixed["activation"] = experts.activation
        last = experts.first + len(experts.down.values) - 1
        self._fixed |= {"experts_min": experts.first, "experts_max": last}

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tokens, top_k = ids.shape
        if tokens <= most_gathered_tokens(top_k, len(self._experts.down.values)):
            return _by_gathered_experts(self._experts, x, ids, weights)
        # Each overload is named, since one that does not match would print a scale, and so wait.
        operator = hpu_ops(x.device).mixture_of_experts
        scale = self._input_scale
        if self._maximum is None:
            gate_up = self._widened("w12", x.dtype)
            down = self._widened("w3", x.dtype)
            return operator.fused_weights(x, ids, weights, gate_up, down, **self._fixed)
        if self._experts.biases:
            run = operator.bias_fp8_fused_weights
        elif scale is None:
            run = operator.fp8_fused_weights_dynamic
        else:
            run = operator.fp8_fused_weights
        scale = row_scales(x, self._maximum) if scale is None else scale
        rounded = to_fp8(x, scale, self._maximum)
        return run(rounded, ids, weights, d_scale_hidden_states=scale, **self._lists, **self._fixed)

    def _widened(self, name: str, dtype: torch.dtype) -> list[Tensor]:
        pairs = zip(self._lists[name], self._lists[f"d_scale_{name}"], strict=True)
        return [Fp8Weight(values, scale, self._width).dense(dtype) for values, scale in pairs]


def _by_gathered_experts(
    experts: Fp8Experts, inputs: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Each choice of each token gathers its expert. That of another rank's gathers any of ours."""
    ids = ids - experts.first
    held = ids.clamp(0, len(experts.down.values) - 1)
    chosen = held.flatten()
    rows = inputs[:, None].expand(*ids.shape, -1).flatten(0, 1)

    gate_up = _gathered(experts.gate_up, chosen)
    gate_and_up = _row_by_row(rows, gate_up, experts.input_scale, experts.maximum)
    if experts.biases:
        inner = clamped_swiglu(gate_and_up + experts.biases[0].index_select(0, chosen))
    else:
        inner = gated(gate_and_up, experts.activation)
    inner = inner.to(inputs.dtype)
    inner_scales = experts.inner_scales
    if inner_scales is not None:
        inner_scales = inner_scales.index_select(0, chosen)[:, None]
    results = _row_by_row(inner, _gathered(experts.down, chosen), inner_scales, experts.maximum)
    if experts.biases:
        results = results + experts.biases[1].index_select(0, chosen)

    weighted = results.view(*ids.shape, -1) * weights[..., None].float()
    # Select, not multiply: an expert that the token did not choose may overflow on it.
    return torch.where((held == ids)[..., None], weighted, 0.0).sum(1).to(inputs.dtype)


def _gathered(weight: Fp8Weight, chosen: Tensor) -> Fp8Weight:
    values = weight.values.index_select(0, chosen)
    return Fp8Weight(values, weight.scale.index_select(0, chosen), weight.block_width)


def _row_by_row(
    rows: Tensor, weight: Fp8Weight, input_scale: Tensor | None, maximum: float | None
) -> Tensor:
    """As `fp8_linear`, but row i meets only matrix i of a stack, and the result is float32."""
    if maximum is None:
        return torch.bmm(rows[:, None], weight.dense(rows.dtype).mT).squeeze(1).float()
    scale = row_scales(rows, maximum) if input_scale is None else input_scale
    rounded = to_fp8(rows, scale, maximum)[:, None]
    # The operator is not known to take a scale for each channel of each matrix, so those follow.
    product = hpu_ops(rows.device).fp8_gemm_v2.scalar(
        rounded, False, weight.values, True, None, torch.float32, 1.0, 1.0
    )
    return product.squeeze(1) * scale * weight.scale


def _one_by_one(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    gate_up_width: int | None,
    down: Tensor,
    down_scale: Tensor,
    down_width: int | None,
    input_scale: Tensor | None,
    inner_scales: Tensor | None,
    maximum: float | None,
    activation: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    def expert(number: int, rows: Tensor) -> Tensor:
        weight = Fp8Weight(gate_up[number], gate_up_scale[number], gate_up_width)
        bias = None if gate_up_bias is None else gate_up_bias[number]
        both = fp8_linear(rows, weight, input_scale, maximum, x.dtype, bias)
        inner = gated(both, activation) if bias is None else clamped_swiglu(both)
        weight = Fp8Weight(down[number], down_scale[number], down_width)
        scale = None if inner_scales is None else inner_scales[number]
        bias = None if down_bias is None else down_bias[number]
        return fp8_linear(inner, weight, scale, maximum, x.dtype, bias)

    return sum_of_chosen(expert, len(down), x, ids, weights)


_EXPERTS = define_operator("fp8_experts", _one_by_one, fake=lambda x, *others: x.new_empty(x.shape))
