"""The operators of Habana's runtime that we use, and the dtypes in which a Gaudi 2 or 3 runs them.

Drawn from gaudi-pytorch-bridge 1.19: docs/Pytorch_Operators.rst, scripts/hpu_op.yaml, the fallback
checks in hpu_ops/ and habana_kernels/, and the dtypes of its own tests. Look an operator up there
before adding it. The card computes int64 as int32, so one entry serves both.
"""

import torch

MAX_RANK = 5
_WIDE = {torch.float32, torch.bfloat16}
_FLOAT = _WIDE | {torch.float16}
_FP8 = {torch.float8_e4m3fn}
_INT = {torch.int32, torch.int64}
_BOOL = {torch.bool}
_ALL = _FLOAT | _FP8 | _INT | _BOOL

_GROUPS = [
    (_ALL, "alias detach expand select slice split split_with_sizes t transpose unbind unsqueeze"),
    (_ALL, "permute squeeze view _unsafe_view _to_copy cat clone copy clamp eq embedding"),
    (_ALL, "empty new_empty full new_zeros zeros_like index_select index_put masked_fill"),
    (_FLOAT | _FP8 | _INT, "amax amin ge gt le lt ne maximum mul sum index_copy"),
    (_FLOAT | _INT, "add sub div pow arange cumsum scalar_tensor ones_like"),
    (_FLOAT | _INT | _BOOL, "any"),
    (_FLOAT | _BOOL, "where"),  # Compiled, it is reported to be wrong on integers.
    (_FLOAT, "abs addmm baddbmm bmm mm exp gelu mean native_layer_norm neg reciprocal rsqrt tanh"),
    (_FLOAT, "floor scatter_add scatter_reduce index_reduce rms_norm rotary_pos_embedding"),
    (_WIDE | _INT, "floor_divide remainder new_full nan_to_num"),
    (_WIDE, "exp2 linear matmul sigmoid silu softplus sdpa_recomp_fwd"),
    (_WIDE | _FP8, "cast_to_fp8_v2 fp8_gemm_v2"),
    (_WIDE | _INT, "block_softmax_adjustment argmax gather sort topk"),
    (_WIDE | _FP8 | _INT | {torch.uint8}, "mixture_of_experts"),
    (_WIDE | _INT, "convert_from_uint4"),
    (_WIDE, "_softmax _log_softmax log"),
    (_BOOL | _INT, "bitwise_and bitwise_not bitwise_or bitwise_xor bitwise_right_shift"),
]
DTYPES = {name: dtypes for dtypes, names in _GROUPS for name in names.split()}


def name_of(operator: torch._ops.OpOverload) -> str:
    """An operator and its in-place form have one name."""
    return operator.overloadpacket.__name__.removesuffix("_")
