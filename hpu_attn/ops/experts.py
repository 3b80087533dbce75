"""Runs the experts that each token chose: by Habana's operator on a Gaudi, or one by one."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from hpu_attn.device.custom_ops import define_operator
from hpu_attn.device.hpu_layers import has_fused_layers, hpu_ops
from hpu_attn.ops.biased_experts import BiasedExperts, clamped_swiglu
from hpu_attn.ops.gating import gated

# Takes x [tokens, hidden], and the experts' ids and weights [tokens, top_k]. Gives the weighted sum
# of the results of those experts that this rank holds. Each format of weights has its own.
Products = Callable[[Tensor, Tensor, Tensor], Tensor]


def mix(
    products: Products, x: Tensor, ids: Tensor, weights: Tensor, weigh_input: bool = False
) -> Tensor:
    """Calls `products` with finite numbers only, and gives NaN to each token that had others.

    Habana does not say how its kernel combines rows, and 0 * NaN is NaN. With `weigh_input` the
    weights multiply what the experts take, as in Llama 4, and not what they give.
    """
    weights = weights.to(x.dtype)
    poison = (x * 0).sum(-1, keepdim=True) + (weights * 0).sum(-1, keepdim=True)
    x = x.masked_fill(poison != 0, 0)
    weights = weights.masked_fill(poison != 0, 0)
    if not weigh_input:
        return products(x, ids, weights) + poison
    # Each choice has an input of its own, so it becomes a token with one expert.
    inputs = (x[:, None] * weights[..., None]).flatten(0, 1)
    results = products(inputs, ids.reshape(-1, 1), torch.ones_like(weights).reshape(-1, 1))
    return results.view(*ids.shape, -1).sum(1) + poison


def unquantized_products(
    gate_up: Tensor,
    down: Tensor,
    first: int,
    biases: tuple[Tensor, Tensor] | None = None,
    activation: str = "silu",
) -> Products:
    """For the experts from id `first` on: [experts, 2 * inner, hidden], [experts, hidden, inner].

    Without biases, an expert's gate rows precede its up rows, and `activation` gates them. With
    them the rows alternate, and it is gpt-oss's clamped SwiGLU.
    """
    if not has_fused_layers(gate_up.device):
        return _Portable(gate_up, down, first, biases, activation)
    if biases:
        return BiasedExperts(gate_up, down, first, biases)
    return _OnGaudi(gate_up, down, first, activation)


def sum_of_chosen(
    expert: Callable[[int, Tensor], Tensor], count: int, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Calls `expert(id, rows)` once for each id in range(count) that a token chose.

    It reads the ids on the host, so a graph can hold it only within a custom operator.
    """
    in_order, choices = ids.flatten().sort(stable=True)
    chosen, sizes = (part.tolist() for part in in_order.unique_consecutive(return_counts=True))
    tokens = choices // ids.shape[1]
    factors = weights.reshape(-1, 1)[choices].float()
    total = x.new_zeros(x.shape, dtype=torch.float32)
    for number, rows, factor in zip(chosen, tokens.split(sizes), factors.split(sizes), strict=True):
        if 0 <= number < count:
            total.index_add_(0, rows, expert(number, x.index_select(0, rows)) * factor)
    return total.to(x.dtype)


class _OnGaudi:
    def __init__(self, gate_up: Tensor, down: Tensor, first: int, activation: str) -> None:
        # The operator takes a tensor for each expert. Within a graph, these views could be copies.
        self._arguments = {
            "w12": gate_up.unbind(),
            "w3": down.unbind(),
            "permuted_weights": True,
            "activation": activation,
            "experts_min": first,
            "experts_max": first + len(down) - 1,
        }

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        operator = hpu_ops(x.device).mixture_of_experts.fused_weights
        return operator(x, ids, weights, **self._arguments)


class _Portable:
    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        first: int,
        biases: tuple[Tensor, Tensor] | None,
        activation: str,
    ) -> None:
        self._weights = (gate_up, down, *(biases or (None, None)))
        self._activation = activation
        self._first = first

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return _EXPERTS(x, ids - self._first, weights, *self._weights, self._activation)


def _one_by_one(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
) -> Tensor:
    def expert(number: int, rows: Tensor) -> Tensor:
        if gate_up_bias is None or down_bias is None:
            return linear(gated(linear(rows, gate_up[number]), activation), down[number])
        inner = clamped_swiglu(linear(rows, gate_up[number], gate_up_bias[number]))
        return linear(inner, down[number], down_bias[number])

    return sum_of_chosen(expert, len(down), x, ids, weights)


# To a graph it is one operator of static shapes, so each replay still runs only the chosen experts.
_EXPERTS = define_operator("experts", _one_by_one, fake=lambda x, *others: x.new_empty(x.shape))
