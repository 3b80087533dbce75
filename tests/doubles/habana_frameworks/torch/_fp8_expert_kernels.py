"""The runtime's mixture of experts in FP8, with static or with dynamic scales for its inputs.

The result has the dtype of the router's weights. The dynamic form is assumed to give each token a
scale of its own between the two products; Habana does not say.
"""

import torch

from habana_frameworks import machine
from habana_frameworks.torch._expert_kernels import gated

FP8 = torch.float8_e4m3fn
_SCHEMA = (
    "(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, "
    "Tensor[] w3, Tensor d_scale_hidden_states, {}Tensor[] d_scale_w12, Tensor[] d_scale_w3, "
    "bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor"
)


def _static(x, ids, weights, w12, w3, scale, inner_scales, w12_scales, w3_scales, *others):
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
        inner = gated(read(x) @ read(w12[i]).T * scale * w12_scales[i], activation)
        if inner_scale is None:
            inner_scale = (inner.abs().amax(-1, keepdim=True) + 1e-12) / most
        inner = (inner / inner_scale).clamp(-most, most).to(FP8)
        shares = (weights.float() * (ids == first + i)).sum(-1)
        total += shares.diag() @ (read(inner) @ read(w3[i]).T * inner_scale * w3_scales[i])
    return total.to(weights.dtype)


def _dynamic(x, ids, weights, w12, w3, scale, *others):
    return _static(x, ids, weights, w12, w3, scale, [None] * len(w3), *others)


_library = torch.library.Library("hpu", "FRAGMENT")
for _name, _more, _kernel in (
    ("fp8_fused_weights", "Tensor[] d_scale_intermediate_hidden_states, ", _static),
    ("fp8_fused_weights_dynamic", "", _dynamic),
):
    _library.define(f"mixture_of_experts.{_name}{_SCHEMA.format(_more)}")
    for _key in ("CPU", "Meta"):
        _library.impl(f"mixture_of_experts.{_name}", _kernel, _key)
