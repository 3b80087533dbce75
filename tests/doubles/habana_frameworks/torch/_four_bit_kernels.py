"""The runtime's operators for int4 and MXFP4, for the inputs that they are known to take.

Neither runs in eager mode: the bridge's own tests skip that. In a mixture, one token's NaN reaches
all the others, as in `_expert_kernels`.
"""

import traceback

import torch

from habana_frameworks import machine

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]

_library = torch.library.Library("hpu", "FRAGMENT")
_library.define(
    "convert_from_uint4(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype) "
    "-> Tensor"
)
_library.define(
    "mixture_of_experts.bias_mxfp4_fused_weights(Tensor hidden_states, "
    "Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, Tensor[] w3, "
    "Tensor[] w12_bias, Tensor[] w3_bias, Tensor[] d_scale_w12, Tensor[] d_scale_w3, *, "
    "int block_size, bool permuted_weights, int experts_min, int experts_max, bool is_fp4, "
    "int chunk_size=0, int total_experts=0, float alpha=1.702, float limit=7.0) -> Tensor"
)


def gpt_swiglu(both, alpha, limit):
    """Gate and up channels alternate."""
    gate = both[:, 0::2].clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (both[:, 1::2].clamp(-limit, limit) + 1)


def _count_call(name):
    """A compiled graph runs here as the code that torch.fx writes for it."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    if not (machine.lazy or any(file.startswith("<eval_with_key>") for file in files)):
        raise RuntimeError(f"{name} is not supported in eager mode.")
    machine.calls[name] += 1


def _nibbles(packed):
    shifts = range(0, 8 * packed.itemsize, 4)
    return torch.stack([(packed >> shift) & 15 for shift in shifts], -1).flatten(1)


def _convert_from_uint4(packed, scale, zero_point, dtype):
    """The groups are runs of rows, and an int32 holds eight columns."""
    if machine.generation < 2:
        raise RuntimeError("The first Gaudi has no int4.")
    if zero_point is None:
        raise RuntimeError("With groups, the kernel crashes on a missing zero point.")
    if not packed.dtype == zero_point.dtype == torch.int32 or scale.dtype != dtype:
        raise RuntimeError("Values and zero points are int32, and scales have the result's dtype.")
    rows, words = packed.shape
    groups = len(scale)
    if rows % groups or scale.shape[1:] != (8 * words,) or zero_point.shape != (groups, words):
        raise RuntimeError("Each group of rows has a scale and a zero point for each column.")
    if packed.is_meta:
        return scale.new_empty(rows, 8 * words)
    _count_call("convert_from_uint4")
    machine.calls["widened_int4"] += 8 * packed.numel()
    steps = _nibbles(packed).view(groups, -1, 8 * words) - _nibbles(zero_point)[:, None]
    return (steps * scale[:, None].float()).to(dtype).view(rows, -1)


def _from_mxfp4(packed, exponents):
    numbers = torch.tensor(_E2M1)[_nibbles(packed).long()]
    return numbers * 2 ** (exponents.float() - 127).repeat_interleave(32, 1)


def _bias_mxfp4(x, ids, weights, *lists, alpha=1.702, limit=7.0, **named):
    w12, w3, w12_bias, w3_bias, w12_scales, w3_scales = lists
    first = named["experts_min"]
    if machine.generation < 2:
        raise RuntimeError("The first Gaudi has no mixture_of_experts.")
    if not (named["block_size"] == 32 and named["permuted_weights"] and named["is_fp4"]):
        raise RuntimeError("MXFP4 needs blocks of 32, permuted weights and is_fp4.")
    if any(given.dtype != torch.bfloat16 for given in (x, weights, *w12_bias, *w3_bias)):
        raise RuntimeError("The input, the router's weights and the biases are bfloat16.")
    if ids.dtype != torch.int32 or x.dim() != 2 or ids.shape != weights.shape:
        raise RuntimeError("The input is [tokens, hidden], and the ids are int32 [tokens, top_k].")
    if any(len(tensors) != named["experts_max"] - first + 1 for tensors in lists):
        raise RuntimeError("There is one weight for each of experts_min to experts_max, inclusive.")
    for packed, scales in zip((*w12, *w3), (*w12_scales, *w3_scales), strict=True):
        is_bytes = packed.dtype == scales.dtype == torch.uint8
        if not is_bytes or packed.shape != (len(scales), 16 * scales.shape[1]):
            raise RuntimeError("Weights and scales are uint8, with 16 bytes for each scale.")
    if x.is_meta:
        return x.new_empty(x.shape)
    _count_call("mxfp4_mixture_of_experts")
    total = torch.zeros(x.shape)
    for i in range(len(w3)):
        both = x.float() @ _from_mxfp4(w12[i], w12_scales[i]).T + w12_bias[i]
        inner = gpt_swiglu(both, alpha, limit).bfloat16().float()
        shares = (weights.float() * (ids == first + i)).sum(-1)
        total += shares.diag() @ (inner @ _from_mxfp4(w3[i], w3_scales[i]).T + w3_bias[i])
    return total.to(x.dtype)


for _key in ("CPU", "Meta"):
    _library.impl("convert_from_uint4", _convert_from_uint4, _key)
    _library.impl("mixture_of_experts.bias_mxfp4_fused_weights", _bias_mxfp4, _key)
