"""The ATen operators that we may use, and the dtypes in which a Gaudi 2 or 3 runs them.

Drawn from gaudi-pytorch-bridge 1.19: docs/Pytorch_Operators.rst, scripts/hpu_op.yaml, the fallback
checks in hpu_ops/ and habana_kernels/, and the dtypes of its own tests. Look an operator up there
before adding it. The card computes int64 as int32, so one entry serves both.
"""

import torch

MAX_RANK = 5
WIDE = {torch.float32, torch.bfloat16}
FLOAT = WIDE | {torch.float16}
FP8, INT, BOOL = {torch.float8_e4m3fn}, {torch.int32, torch.int64}, {torch.bool}
ALL = FLOAT | FP8 | INT | BOOL

_GROUPS = [
    (ALL, "alias detach expand select slice split split_with_sizes t transpose unbind unsqueeze"),
    (ALL, "permute squeeze view _unsafe_view _to_copy cat clone copy_ clamp eq embedding"),
    (ALL, "empty new_empty new_zeros zeros_like index_select index_put_"),
    (FLOAT | FP8 | INT, "amax amin ge gt lt ne maximum mul sum index_copy index_copy_"),
    (FLOAT | INT, "add sub div pow arange cumsum scalar_tensor ones_like"),
    (FLOAT | INT | BOOL, "any where"),
    (FLOAT, "abs addmm bmm mm gelu mean native_layer_norm neg reciprocal rsqrt tanh"),
    (FLOAT, "scatter_add scatter_reduce"),
    (WIDE | INT, "floor_divide remainder new_full nan_to_num_"),
    (WIDE, "exp2 silu sdpa_recomp_fwd"),
    (FLOAT, "rms_norm rotary_pos_embedding"),
    (BOOL, "bitwise_and bitwise_not bitwise_or"),
]
DTYPES = {name: dtypes for dtypes, names in _GROUPS for name in names.split()}
# These take int64 indices beside their data, and those give booleans.
_INDEXED, _COMPARING = ("scatter_add", "scatter_reduce"), ("ge", "gt", "lt", "ne")


def objection(operator, args, tensors):
    """Why a Gaudi would leave this call to the host, or None. `tensors` ends with the result."""
    name = operator.overloadpacket.__name__
    if name not in DTYPES:
        return f"{operator} is not on the list"
    if (rank := max(x.dim() for x in tensors)) > MAX_RANK:
        return f"{operator} at rank {rank}"
    if name in _INDEXED:
        tensors = [x for x in tensors if x is not args[2]]
    elif name in _COMPARING:
        tensors = tensors[:-1]
    if wrong := {x.dtype for x in tensors} - DTYPES[name]:
        return f"{operator} in {', '.join(sorted(map(str, wrong)))}"
    return None
