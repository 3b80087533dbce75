"""Attention by Habana's FusedSDPA, which holds no logits in memory.

Queries and results are [rows, kv_heads, queries, group, head_size], and K and V are
[rows, kv_heads, keys, head_size].

It adds its mask where we would select, so a bad key would reach the queries that it is hidden from.
Such a key is therefore zeroed, and the queries that do see it are made NaN afterwards.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.softmax import HIDDEN, Partial, one_or_nan, sdpa_dtype
from hpu_attn.config.settings import Precision

_LARGEST_SOUND_KEY = 1e18  # Beyond it a logit could overflow.


class _Results(NamedTuple):
    """What the operator returns, as [rows, kv_heads, group, queries, head_size or 1]."""

    output: Tensor
    row_max: Tensor  # This and the next hold nothing in causal mode.
    inverse_row_sum: Tensor


def causal(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, arithmetic: Arithmetic
) -> Tensor:
    """Attend within whole prompts. It skips the keys above the diagonal, and takes no mask."""
    keys, is_sound = _zero_bad_keys(keys.to(sdpa_dtype(query.dtype)))
    results = _call(query, keys, values, None, scale, arithmetic, is_causal=True)
    output = results.output.transpose(2, 3)
    return output * one_or_nan(_follows_no_bad_key(is_sound), output.dtype)


def in_sdpa_layout(query: Tensor) -> Tensor:
    """Lay the query out in memory as `masked` needs it, so that it is not copied for each piece."""
    return query.transpose(2, 3).contiguous().transpose(2, 3)


def masked(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float,
    arithmetic: Arithmetic,
) -> Partial:
    """Attend to one piece of the keys. The mask is additive, contiguous and has all the rows."""
    is_intact = None
    # A mask of one row hides only padding, which repeats a key that all these queries see.
    if mask is not None and mask.shape[2] == query.shape[2]:
        keys, is_sound = _zero_bad_keys(keys.to(mask.dtype))
        # With the sound keys hidden too, a query that sees no bad key sees nothing.
        is_intact = mask.masked_fill(is_sound, HIDDEN).amax(-1, keepdim=True) < 0
    output, row_max, inverse_row_sum = _call(
        query, keys, values, mask, scale, arithmetic, is_causal=False
    )
    output = output.transpose(2, 3)
    if is_intact is not None:
        output = output * one_or_nan(is_intact, output.dtype)
    return Partial(
        row_max=row_max.transpose(2, 3).float(),
        row_sum=inverse_row_sum.transpose(2, 3).float().reciprocal(),
        output=output,
    )


def _call(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float,
    arithmetic: Arithmetic,
    is_causal: bool,
) -> _Results:
    dtype = sdpa_dtype(query.dtype)
    # Never the "fast" mode, which a Gaudi 2 gets wrong where a few keys dominate.
    softmax_mode = "none"
    if dtype == torch.bfloat16 and arithmetic.precision(dtype) != Precision.DEFAULT:
        softmax_mode = "fp32"

    # It wants grouped heads as [rows, kv_heads, group or 1, length, head_size].
    query = query.transpose(2, 3).to(dtype)
    keys = keys[:, :, None].to(dtype)
    values = values[:, :, None].to(dtype)
    if mask is not None:
        mask = mask.transpose(2, 3)
    requires_backward = not is_causal  # That is what makes it return the maximum and the sum.
    if requires_backward:  # It is then known to run only on contiguous tensors.
        query = query.contiguous()
        keys = keys.contiguous()
        values = values.contiguous()

    dropout = 0.0
    valid_seq_lens = None
    results = arithmetic.hpu_ops.sdpa_recomp_fwd(
        query,
        keys,
        values,
        mask,
        dropout,
        scale,
        is_causal,
        requires_backward,
        softmax_mode,
        valid_seq_lens,
        "right",  # the side of any padding
    )
    return _Results(output=results[0], row_max=results[1], inverse_row_sum=results[2])


def _zero_bad_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys with the bad ones zeroed, and which were sound, as [rows, 1, 1, 1, keys]."""
    is_sound = keys.abs().amax((1, 3), keepdim=True) < _LARGEST_SOUND_KEY
    return keys.masked_fill(~is_sound, 0), is_sound.transpose(2, 3)[:, None]


def _follows_no_bad_key(is_sound: Tensor) -> Tensor:
    """Return [rows, 1, queries, 1, 1], for queries that are at the positions of the keys."""
    bad_keys_so_far = (~is_sound).int().cumsum(-1)
    return bad_keys_so_far.transpose(2, 4) == 0
