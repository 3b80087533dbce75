"""An encoder's attention, in which each token sees all tokens of its own input.

Queries, keys, values and results are [rows, length, heads, head_size]. A row may hold several
inputs, which a mask keeps apart.
"""

import torch
from torch import Tensor

from hpu_attn.attention.kernels import dense
from hpu_attn.attention.kernels.config import KernelConfig
from hpu_attn.attention.kernels.softmax import additive_mask, joined, one_or_nan

_MOST_PAIRS = 2**27  # of a query and a key under one mask. A card fails on a mask of 2 GiB.


def row_masks(config: KernelConfig, inputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Build a mask for each few rows. `inputs` is [rows, length], and names each token's input."""
    rows_per_call = max(1, _MOST_PAIRS // inputs.shape[1] ** 2)
    masks = []
    for rows in inputs.split(rows_per_call):
        hidden = rows[:, None, :, None, None] != rows[:, None, None, None, :]
        masks.append(additive_mask(hidden, dtype) if config.uses_fused_sdpa else hidden)
    return tuple(masks)


def attend_in_rows(
    config: KernelConfig, query: Tensor, key: Tensor, value: Tensor, masks: tuple[Tensor, ...]
) -> Tensor:
    # A hidden value is multiplied by 0, which would keep its NaN. So one that is not finite is
    # zeroed under a key of NaN, as in a cache, and reaches only the queries that see it.
    is_sound = (value * 0).sum(-1, keepdim=True) == 0
    value = value.masked_fill(~is_sound, 0)
    key = key * one_or_nan(is_sound, key.dtype)
    outputs = []
    start = 0
    for mask in masks:
        rows = slice(start, start + len(mask))
        outputs.append(_attend(config, query[rows], key[rows], value[rows], mask))
        start = rows.stop
    return joined(outputs)


def attend_alone(config: KernelConfig, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend within rows that each hold one input and no padding."""
    if not config.arithmetic.has_cpu_flash:
        return _attend(config, query, key, value, mask=None)
    # Flash attention may drop a logit of NaN, so a key that is not finite spoils its value.
    value = torch.add(value, key, alpha=0)
    output = torch.nn.functional.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        scale=config.scoring.scale,
    )
    return output.transpose(1, 2)


def _attend(
    config: KernelConfig, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    result = dense.attend(
        config,
        query.transpose(1, 2).unsqueeze(3),  # Each KV head has a group of one query head.
        key.transpose(1, 2),
        value.transpose(1, 2),
        config.scoring.scale,
        mask,
        distances=None,
    )
    return result.output.squeeze(3).transpose(1, 2).to(query.dtype)
