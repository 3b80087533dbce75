"""The runtime's mixture of experts in FP8, with static or with dynamic scales for its inputs.

The result has the dtype of the router's weights. The dynamic form is assumed to give each token a
scale of its own between the two products; Habana does not say.
"""

from functools import partial

import torch

from habana_frameworks import machine
from habana_frameworks.torch._expert_kernels import gated
from habana_frameworks.torch._four_bit_kernels import gpt_swiglu

FP8 = torch.float8_e4m3fn
_SCHEMA = (
    "(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, "
    "Tensor[] w3, Tensor d_scale_hidden_states, {}Tensor[] d_scale_w12, Tensor[] d_scale_w3, "
    "bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor"
)


def _static(
    x, ids, weights, w12, w3, scale, inner_scales, w12_scales, w3_scales, *others, biases=None
):
    """With `biases`, one pair for each expert, the activation is a function."""
    permuted, activation, first, last = others
    assert machine.generation > 1, "The first Gaudi has no FP8."
    assert (permuted, ids.dtype) == (True, torch.int64)
    assert all(factor.dtype == FP8 for factor in (x, *w12, *w3))
    assert len(w12) == last - first + 1, "The range of experts is inclusive."
    pairs = zip((*w12, *w3), (*w12_scales, *w3_scales), strict=True)
    assert all(s.shape == w.shape[:1] for w, s in pairs), "Each channel has a scale."
    if x.is_meta:
        return weights.new_empty(x.shape)
    machine.calls["fp8_mixture_of_experts"] += 1
    most, total = 240 if machine.generation == 2 else 448, torch.zeros(x.shape)

    def read(numbers):
        return numbers.float().masked_fill(numbers.float().abs() > most, torch.nan)

    for i, inner_scale in enumerate(inner_scales):
        both = read(x) @ read(w12[i]).T * scale * w12_scales[i]
        inner = activation(both + biases[i][0]) if biases else gated(both, activation)
        if inner_scale is None:
            inner_scale = (inner.abs().amax(-1, keepdim=True) + 1e-12) / most
        inner = (inner / inner_scale).clamp(-most, most).to(FP8)
        shares = (weights.float() * (ids == first + i)).sum(-1)
        result = read(inner) @ read(w3[i]).T * inner_scale * w3_scales[i]
        total += shares.diag() @ (result + biases[i][1] if biases else result)
    return total.to(weights.dtype)


def _dynamic(x, ids, weights, w12, w3, scale, *others):
    return _static(x, ids, weights, w12, w3, scale, [None] * len(w3), *others)


def _biased(x, ids, weights, w12, w3, w12_bias, w3_bias, *scales, alpha=1.702, limit=7.0, **named):
    if any(given.dtype != torch.bfloat16 for given in (weights, *w12_bias, *w3_bias)):
        raise RuntimeError("bias_fp8_fused_weights gives bfloat16, and takes its biases so.")
    activation = partial(gpt_swiglu, alpha=alpha, limit=limit)
    others = named["permuted_weights"], activation, named["experts_min"], named["experts_max"]
    biases = list(zip(w12_bias, w3_bias, strict=True))
    return _static(x, ids, weights, w12, w3, *scales, *others, biases=biases)


_library = torch.library.Library("hpu", "FRAGMENT")
_library.define(
    "mixture_of_experts.bias_fp8_fused_weights(Tensor hidden_states, Tensor expert_routing_table, "
    "Tensor router_weights, Tensor[] w12, Tensor[] w3, Tensor[] w12_bias, Tensor[] w3_bias, "
    "Tensor d_scale_hidden_states, Tensor[] d_scale_intermediate_hidden_states, "
    "Tensor[] d_scale_w12, Tensor[] d_scale_w3, *, bool permuted_weights, int experts_min, "
    "int experts_max, int chunk_size=0, int total_experts=0, float alpha=1.702, float limit=7.0) "
    "-> Tensor"
)
for _key in ("CPU", "Meta"):
    _library.impl("mixture_of_experts.bias_fp8_fused_weights", _biased, _key)
for _name, _more, _kernel in (
    ("fp8_fused_weights", "Tensor[] d_scale_intermediate_hidden_states, ", _static),
    ("fp8_fused_weights_dynamic", "", _dynamic),
):
    _library.define(f"mixture_of_experts.{_name}{_SCHEMA.format(_more)}")
    for _key in ("CPU", "Meta"):
        _library.impl(f"mixture_of_experts.{_name}", _kernel, _key)
