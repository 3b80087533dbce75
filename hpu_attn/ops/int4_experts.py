"""Gated experts whose weights are packed four-bit integers."""

import torch
from torch import Tensor

from hpu_attn.cost.expert_gathering import most_gathered_int4_tokens
from hpu_attn.device.custom_ops import define_operator
from hpu_attn.device.hpu_layers import has_fused_layers, hpu_ops
from hpu_attn.ops import int4_cpu
from hpu_attn.ops.experts import Products, sum_of_chosen
from hpu_attn.ops.gating import gated
from hpu_attn.ops.int4 import Int4Weight, widened


def int4_products(gate_up: Int4Weight, down: Int4Weight, first: int, activation: str) -> Products:
    """For the experts from id `first` on. An expert's gate rows precede its up rows."""
    if has_fused_layers(down.values.device):
        return _OnGaudi(gate_up, down, first, activation)

    def on_cpu(inputs: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        matrices = gate_up.values, gate_up.scales, down.values, down.scales
        return _EXPERTS(inputs, ids - first, weights, *matrices, activation)

    return on_cpu


class _OnGaudi:
    """Each choice widens its expert, unless there are more choices than experts.

    Then each expert is widened once, for Habana's operator.
    """

    def __init__(self, gate_up: Int4Weight, down: Int4Weight, first: int, activation: str) -> None:
        self._activation = activation
        self._gate_up = _tensors_of(gate_up)
        self._down = _tensors_of(down)
        self._first = first
        self._count = len(down.values)
        # They are split here, since within a graph these views could be copies.
        self._each_gate_up = list(zip(*map(Tensor.unbind, self._gate_up), strict=True))
        self._each_down = list(zip(*map(Tensor.unbind, self._down), strict=True))

    def __call__(self, inputs: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if len(ids) <= most_gathered_int4_tokens(ids.shape[1], self._count):
            return self._by_chosen_experts(inputs, ids - self._first, weights)
        return hpu_ops(inputs.device).mixture_of_experts.fused_weights(
            inputs,
            ids,
            weights,
            [widened(*expert) for expert in self._each_gate_up],
            [widened(*expert) for expert in self._each_down],
            permuted_weights=False,
            activation=self._activation,
            experts_min=self._first,
            experts_max=self._first + self._count - 1,
        )

    def _by_chosen_experts(self, inputs: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """A choice of another rank's expert runs one of this rank's, and is left out of the sum."""
        held = ids.clamp(0, self._count - 1)
        chosen = held.flatten()
        rows = inputs[:, None].expand(*ids.shape, -1).reshape(len(chosen), 1, -1)
        inner = gated(torch.bmm(rows, _gathered(self._gate_up, chosen)), self._activation)
        results = torch.bmm(inner, _gathered(self._down, chosen))
        weighted = results.view(*ids.shape, -1).float() * weights[..., None].float()
        return torch.where((held == ids)[..., None], weighted, 0.0).sum(1).to(inputs.dtype)


def _tensors_of(weight: Int4Weight) -> list[Tensor]:
    return [tensor for tensor in weight if tensor is not None]


def _gathered(stacks: list[Tensor], chosen: Tensor) -> Tensor:
    """[choices, columns, rows]. Matrices that lie end to end are one matrix to the operator."""
    end_to_end = [stack.index_select(0, chosen).flatten(0, 1) for stack in stacks]
    return widened(*end_to_end).unflatten(0, (len(chosen), -1))


def _one_by_one(
    inputs: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    activation: str,
) -> Tensor:
    def expert(number: int, rows: Tensor) -> Tensor:
        inner = gated(int4_cpu.product(rows, gate_up[number], gate_up_scales[number]), activation)
        result = int4_cpu.product(inner, down[number], down_scales[number])
        return result[:, : inputs.shape[1]]

    return sum_of_chosen(expert, len(down), inputs, ids, weights)


_EXPERTS = define_operator(
    "int4_experts", _one_by_one, fake=lambda inputs, *others: inputs.new_empty(inputs.shape)
)
