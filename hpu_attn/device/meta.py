"""Torch's `meta` device: shapes without data, on which any host sync raises.

It takes the branches that a Gaudi takes, so the cost meter can count a card's work without one.
For that it knows the shapes that Habana's operators return, and nothing else of them.
"""

from typing import Any

import torch
from torch import Tensor

from hpu_attn.device.base import Device
from hpu_attn.device.cuts import Arguments, CutLayer, PartReplay
from hpu_attn.device.graph_backend import GraphBackend, Program
from hpu_attn.device.memory import Memory
from hpu_attn.device.operators import Operators
from hpu_attn.device.runtime import Runtime


def _sdpa(q: Tensor, *_: object) -> tuple[Tensor, ...]:
    rows = (*q.shape[:-1], 1)
    statistics = q.new_empty(rows), q.new_empty(rows, dtype=torch.float32)
    return q.new_empty(q.shape), *statistics, q.new_empty(1, dtype=torch.int32)


def _to_fp8(x: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(0, dtype=torch.float32)


def _product(left: Tensor, right: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return left.new_empty((*left.shape[:-1], right.shape[-1]), dtype=dtype)


def _fp8_product(
    left: Tensor, _: bool, right: Tensor, transposed: bool, __: None, dtype: torch.dtype, *___: Any
) -> Tensor:
    return _product(left, right.mT if transposed else right, dtype)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    dtype = x.dtype if x.dtype == weight.dtype else torch.float32
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((*x.shape[:-1], 1), dtype=dtype)


def _experts(x: Tensor, ids: Tensor, weights: Tensor, *_: object, **__: object) -> Tensor:
    return weights.new_empty(x.shape)


def _from_uint4(packed: Tensor, scale: Tensor, zero_point: Tensor, dtype: torch.dtype) -> Tensor:
    return packed.new_empty((len(packed), 8 * packed.shape[1]), dtype=dtype)


_CAST = "bool stochastic_rounding, bool is_amax, ScalarType dtype) -> (Tensor, Tensor)"
_GEMM = "(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype"
_ROUTED = "(Tensor x, Tensor ids, Tensor weights, Tensor[] w12, Tensor[] w3"
_SCALES = "Tensor d_scale_hidden_states, Tensor[] d_scale_w12, Tensor[] d_scale_w3"
_BIASES = "Tensor[] w12_bias, Tensor[] w3_bias"
_LIMITS = "float alpha, float limit"
_RANGE = "bool permuted_weights, int experts_min, int experts_max) -> Tensor"
_SHAPES = torch.library.Library("hpu_attn_shapes", "DEF")
for _schema, _function in {
    "sdpa_recomp_fwd(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, "
    "bool is_causal, bool requires_backward, str softmax_mode, Tensor? valid_seq_len, "
    "str seq_padding_type) -> (Tensor, Tensor, Tensor, Tensor)": _sdpa,
    f"cast_to_fp8_v2(Tensor input, Tensor scale, {_CAST}": _to_fp8,
    f"cast_to_fp8_v2.scalar(Tensor input, float scale, {_CAST}": _to_fp8,
    f"fp8_gemm_v2{_GEMM}, Tensor A_scale_inv, Tensor? B_scale_inv, Tensor? bias=None, "
    "bool accumulate=False) -> Tensor": _fp8_product,
    f"fp8_gemm_v2.scalar{_GEMM}, float A_scale_inv, float B_scale_inv) -> Tensor": _fp8_product,
    "matmul(Tensor left, Tensor right) -> Tensor": _product,
    "rms_norm(Tensor data_in, Tensor gamma, float epsilon) -> (Tensor, Tensor)": _rms_norm,
    "rotary_pos_embedding(Tensor input, Tensor sin, Tensor cos, Tensor? position_ids, int offset, "
    "int mode) -> Tensor": lambda x, *_: x.new_empty(x.shape),
    f"mixture_of_experts.fused_weights{_ROUTED}, *, str activation, {_RANGE}": _experts,
    f"mixture_of_experts.fp8_fused_weights_dynamic{_ROUTED}, *, {_SCALES}, str activation, "
    f"{_RANGE}": _experts,
    f"mixture_of_experts.fp8_fused_weights{_ROUTED}, *, {_SCALES}, "
    f"Tensor[] d_scale_intermediate_hidden_states, str activation, {_RANGE}": _experts,
    f"mixture_of_experts.bias_fp8_fused_weights{_ROUTED}, *, {_BIASES}, {_SCALES}, "
    f"Tensor[] d_scale_intermediate_hidden_states, {_LIMITS}, {_RANGE}": _experts,
    f"mixture_of_experts.bias_mxfp4_fused_weights{_ROUTED}, {_BIASES}, Tensor[] d_scale_w12, "
    f"Tensor[] d_scale_w3, *, int block_size, bool is_fp4, {_LIMITS}, {_RANGE}": _experts,
    "convert_from_uint4(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype) "
    "-> Tensor": _from_uint4,
}.items():
    _SHAPES.define(_schema)
    _SHAPES.impl(_schema.partition("(")[0], _function, "Meta")


class MetaDevice(Device):
    def __init__(self, where: torch.device) -> None:
        super().__init__(where, Runtime(), Memory(), _NoGraphs(), _Operators())


class _NoGraphs(GraphBackend):
    def capture(self, program: Program) -> Program:
        return program

    def capture_part(self, layer: CutLayer, example: Arguments) -> PartReplay:
        return lambda arguments: layer.run_part(arguments.record)


class _Operators(Operators):
    hpu = torch.ops.hpu_attn_shapes

    def float32_product(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.ops.hpu_attn_shapes.matmul(left, right)
