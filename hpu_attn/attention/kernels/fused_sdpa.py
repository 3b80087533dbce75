"""Attention by Habana's FusedSDPA, which holds no logits in memory.

Queries and results are [rows, kv_heads, queries, group, head_size], and K and V are
[rows, kv_heads, keys, head_size].

It adds its mask where we would select, so a bad key would reach the queries that it is hidden from.
Such a key is therefore zeroed, and the queries that do see it are made NaN afterwards.
"""

import torch
from torch import Tensor

from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.prefill_masks import sdpa_dtype
from hpu_attn.attention.kernels.softmax import HIDDEN, Partial
from hpu_attn.config.settings import Precision

_LARGEST_SOUND_KEY = 1e18  # Beyond it a logit could overflow.


def causal(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, arithmetic: Arithmetic
) -> Tensor:
    """Whole prompts. It skips the keys above the diagonal, and takes no mask."""
    keys, sound = _cleaned(keys.to(sdpa_dtype(query.dtype)))
    output, _, _ = _call(query, keys, values, None, scale, arithmetic, whole=True)
    return output * _nan_unless((~sound).int().cumsum(-1).transpose(2, 4) == 0, output.dtype)


def laid_out(query: Tensor) -> Tensor:
    """The query in the layout that `masked` needs, so that it is not copied for each piece."""
    return query.transpose(2, 3).contiguous().transpose(2, 3)


def masked(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float,
    arithmetic: Arithmetic,
) -> Partial:
    """One piece of the keys. The mask is contiguous, and has all the rows."""
    intact = None
    # A mask of one row hides only padding, which repeats a key that all these queries see.
    if mask is not None and mask.shape[2] == query.shape[2]:
        keys, sound = _cleaned(keys.to(mask.dtype))
        intact = mask.masked_fill(sound, HIDDEN).amax(-1, keepdim=True) < 0  # It sees no bad key.
    output, row_max, inverse_sum = _call(query, keys, values, mask, scale, arithmetic, whole=False)
    if intact is not None:
        output = output * _nan_unless(intact, output.dtype)
    return Partial(row_max.float(), inverse_sum.float().reciprocal(), output)


def _call(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float,
    arithmetic: Arithmetic,
    whole: bool,
) -> list[Tensor]:
    """The output, the row maximum and the inverse of the row sum. `whole` skips the last two."""
    dtype = sdpa_dtype(query.dtype)
    # Never the "fast" mode, which a Gaudi 2 gets wrong where a few keys dominate.
    widened = dtype == torch.bfloat16 and arithmetic.precision(dtype) != Precision.DEFAULT
    mode = "fp32" if widened else "none"
    # It wants grouped heads as [rows, kv_heads, group or 1, length, head_size].
    factors = [x.to(dtype) for x in (query.transpose(2, 3), keys[:, :, None], values[:, :, None])]
    if not whole:  # With its sums, it is known to run only on contiguous tensors.
        factors = [x.contiguous() for x in factors]
    mask = None if mask is None else mask.transpose(2, 3)
    results = arithmetic.hpu_ops.sdpa_recomp_fwd(
        *factors, mask, 0.0, scale, whole, not whole, mode, None, "right"
    )
    return [x if whole and i else x.transpose(2, 3) for i, x in enumerate(results[:3])]


def _cleaned(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The keys with the bad ones zeroed, and which were sound, as [rows, 1, 1, 1, keys]."""
    sound = keys.abs().amax((1, 3), keepdim=True) < _LARGEST_SOUND_KEY
    return keys.masked_fill(~sound, 0), sound.transpose(2, 3)[:, None]


def _nan_unless(intact: Tensor, dtype: torch.dtype) -> Tensor:
    """1 or NaN. It is 0 / 0, since hpu_backend cuts a graph in two at a NaN constant."""
    ones = intact.to(dtype)
    return ones / ones
