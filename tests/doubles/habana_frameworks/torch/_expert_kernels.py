"""The runtime's mixture of experts, for the inputs that it is known to take.

How the real kernel combines rows is not published. This one takes the worst case, a product with a
matrix of weights, in which one token's NaN reaches all the others.
"""

from functools import partial

import torch

from habana_frameworks import machine

_COMMON = (
    "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, "
    "Tensor[] w3"
)
_library = torch.library.Library("hpu", "FRAGMENT")
_library.define(
    f"mixture_of_experts.fused_weights({_COMMON}, bool permuted_weights, str activation, "
    "int experts_min, int experts_max) -> Tensor"
)
_library.define(
    f"mixture_of_experts.bias_fused_weights({_COMMON}, Tensor[] w12_bias, Tensor[] w3_bias, *, "
    "bool permuted_weights, int experts_min, int experts_max, int chunk_size=0, "
    "int total_experts=0, float alpha=1.702, float limit=7.0) -> Tensor"
)


def _mixture(x, ids, weights, w12, w3, permuted, activate, first, last):
    if machine.generation < 2:
        raise RuntimeError("The first Gaudi has no mixture_of_experts.")
    if x.dim() != 2 or ids.dim() != 2 or ids.shape != weights.shape or len(ids) != len(x):
        raise RuntimeError("The input is [tokens, hidden], and ids and weights [tokens, top_k].")
    if ids.dtype != torch.int64 or any(w.dtype != x.dtype for w in (weights, *w12, *w3)):
        raise RuntimeError("The ids are int64, and all weights have the dtype of the input.")
    if not len(w12) == len(w3) == last - first + 1:
        raise RuntimeError("There is one weight for each of experts_min to experts_max, inclusive.")
    if x.is_meta:
        return x.new_empty(x.shape)
    machine.calls["mixture_of_experts"] += 1
    total = torch.zeros(x.shape)
    for i, pair in enumerate(zip(w12, w3, strict=True)):
        into, out_of = (w.float().T if permuted else w.float() for w in pair)
        shares = (weights.float() * (ids == first + i)).sum(-1)
        total += shares.diag() @ (activate(x.float() @ into) @ out_of)
    return total.to(x.dtype)


def gated(both, activation):
    gate, up = both.chunk(2, -1)
    if activation == "gelu":  # vllm-gaudi notes that the kernel has this approximation.
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    return getattr(torch.nn.functional, activation)(gate) * up


def _fused_weights(x, ids, weights, w12, w3, permuted, activation, first, last):
    if activation not in ("gelu", "relu", "silu"):
        raise RuntimeError(f"mixture_of_experts has no activation {activation}.")
    activate = partial(gated, activation=activation)
    return _mixture(x, ids, weights, w12, w3, permuted, activate, first, last)


def _bias_fused_weights(*arguments, **options):
    """Only bfloat16 has been tried on a card, so no dtype is known to work."""
    raise RuntimeError("bias_fused_weights hangs a Gaudi 2. The double raises instead.")


for _key in ("CPU", "Meta"):
    _library.impl("mixture_of_experts.fused_weights", _fused_weights, _key)
    _library.impl("mixture_of_experts.bias_fused_weights", _bias_fused_weights, _key)
