"""Products with packed four-bit integers on the CPU.

The values lie in blocks of rows, as torch's kernel reads them: uint8 [blocks, columns, rows of a
block / 2], with the block's first half in the low bits. The scales are [groups, rows, 2], and a
number stands for (value - 8) * scales[..., 0] + scales[..., 1].
"""

from functools import cache

import torch
from torch import Tensor

from hpu_attn.ops.int4_matrix import Int4Matrix, paired_by_column

_MIDDLE = 8
_AVX512_BLOCK = 64
_AVX2_BLOCK = 32
# With AVX-512, more tokens than this repay widening the weight for torch's dense product.
_MOST_PACKED_TOKENS = 64
_NUMBERS_AT_ONCE = 2**20  # So many stay in the processor's cache.


def block_rows() -> int:
    return _kernels_block_rows() or _AVX2_BLOCK


def in_blocks(matrix: Int4Matrix, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The values and the scales, of a matrix or stack whose rows are whole blocks."""
    offsets = (_MIDDLE - matrix.zeros) * matrix.scales
    scales = torch.stack([matrix.scales.mT, offsets.mT], -1).to(dtype)
    return _values_in_blocks(matrix.values.view(torch.uint8), block_rows()), scales


def product(inputs: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    """From [tokens, columns] to [tokens, rows]."""
    blocks, columns, half_block = values.shape
    groups, rows, _ = scales.shape
    if _is_quicker_packed(inputs):
        multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
        return multiply(inputs.contiguous(), values.view(rows, -1), columns // groups, scales)
    step = max(1, _NUMBERS_AT_ONCE // (2 * half_block * columns))
    parts = zip(values.split(step), scales.split(step * rows // blocks, 1), strict=True)
    return torch.cat([inputs @ _widened(*part) for part in parts], 1)


def _is_quicker_packed(inputs: Tensor) -> bool:
    """Torch's kernel has vectors only for bfloat16."""
    if inputs.dtype != torch.bfloat16 or _kernels_block_rows() is None:
        return False
    return len(inputs) <= _MOST_PACKED_TOKENS or _kernels_block_rows() == _AVX2_BLOCK


def _widened(values: Tensor, scales: Tensor) -> Tensor:
    """[columns, rows]."""
    by_column = values.transpose(0, 1)
    numbers = torch.cat([by_column & 15, by_column >> 4], -1).view(torch.int8).sub_(_MIDDLE)
    groups, rows, _ = scales.shape
    by_group = numbers.reshape(groups, -1, rows).to(scales.dtype)
    factors, offsets = scales.movedim(-1, 0).contiguous()[:, :, None]
    return torch.addcmul(offsets, by_group, factors, out=by_group).view(-1, rows)


def _values_in_blocks(pairs: Tensor, rows: int) -> Tensor:
    """`pairs` is uint8 [..., all rows, columns / 2]."""
    low, high = pairs.unflatten(-2, (-1, 2, rows // 2)).unbind(-3)
    return paired_by_column(low, high)


@cache
def _kernels_block_rows() -> int | None:
    """Torch's layout depends on the processor. It is None where that is neither of x86's two."""
    generator = torch.Generator().manual_seed(0)
    sample = torch.randint(16, (128, 32), generator=generator, dtype=torch.int32, device="cpu")
    theirs = torch.ops.aten._convert_weight_to_int4pack_for_cpu(sample, 1).flatten()
    pairs = (sample[:, 0::2] + 16 * sample[:, 1::2]).to(torch.uint8)
    for rows in (_AVX512_BLOCK, _AVX2_BLOCK):
        if torch.equal(_values_in_blocks(pairs, rows).flatten(), theirs):
            return rows
    return None
