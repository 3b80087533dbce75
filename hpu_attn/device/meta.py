"""Torch's `meta` device: shapes without data, on which any host sync raises.

It takes the branches that a Gaudi takes, so the cost meter can count a card's work without one.
For that it knows the shapes that Habana's operators return, and nothing else of them.
"""

import torch
from torch import Tensor

from hpu_attn.device.base import Device
from hpu_attn.device.graphs import GraphBackend, Program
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


_SHAPES = torch.library.Library("hpu_attn_shapes", "DEF")
for _schema, _function in {
    "sdpa_recomp_fwd(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, "
    "bool is_causal, bool requires_backward, str softmax_mode, Tensor? valid_seq_len, "
    "str seq_padding_type) -> (Tensor, Tensor, Tensor, Tensor)": _sdpa,
    "cast_to_fp8_v2(Tensor input, float scale, bool stochastic_rounding, bool is_amax, "
    "ScalarType dtype) -> (Tensor, Tensor)": _to_fp8,
    "fp8_gemm_v2(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
    "float A_scale_inv, float B_scale_inv) -> Tensor": lambda a, _, b, *x: _product(a, b, x[2]),
    "matmul(Tensor left, Tensor right) -> Tensor": _product,
}.items():
    _SHAPES.impl(_SHAPES.define(_schema), _function, "Meta")


class MetaDevice(Device):
    def __init__(self, where: torch.device) -> None:
        super().__init__(where, Runtime(), Memory(), _NoGraphs(), _Operators())


class _NoGraphs(GraphBackend):
    def capture(self, program: Program) -> Program:
        return program


class _Operators(Operators):
    hpu = torch.ops.hpu_attn_shapes

    def float32_product(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.ops.hpu_attn_shapes.matmul(left, right)
