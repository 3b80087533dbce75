"""A piece of a prefill by torch's flash attention for the CPU, which holds no logits in memory.

Queries and results are [rows, kv_heads, queries, group, head_size], and K and V are
[rows, kv_heads, keys, head_size].

Its causal mode hides a key by selection, so a bad key reaches no earlier query. But its maximum and
its exp may drop a NaN, so the queries that see one are made NaN afterwards.
"""

import torch
from torch import Tensor

from hpu_attn.attention.kernels.softmax import TINY, Partial


def attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Partial:
    """Attend in float32. The `mask` is added, so it may hide only padding, which repeats a key."""
    query = query.transpose(1, 2).contiguous().float()  # [rows, queries, kv_heads, group, size]
    # K and V are read once for each block of queries, which is quicker with a head's side by side.
    keys = keys.contiguous().float()
    values = values.contiguous().float()
    if scale < TINY:  # Torch scales the -inf of a hidden key too.
        query = query * scale
        scale = 1.0
    output, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        query.flatten(2, 3).transpose(1, 2),
        keys,
        values,
        is_causal=causal,
        attn_mask=None if mask is None else mask[:, :, 0].float(),
        scale=scale,
    )
    heads_by_group = query.shape[2:4]
    output = output.unflatten(1, heads_by_group).transpose(2, 3)
    lse = lse.unflatten(1, heads_by_group).transpose(2, 3)

    # Each poison is 0 or NaN: zero times a finite number is zero, and times anything else is NaN.
    key_poison = keys.sum(-1, keepdim=True) * 0
    poison = key_poison.cumsum(2) if causal else key_poison.sum(2, keepdim=True)
    poison = poison + query.sum(-1).transpose(1, 2) * 0
    poison = (poison + lse * 0)[..., None]
    # With the log-sum-exp in place of the maximum, the sum is 1.
    return Partial(lse[..., None] + poison, torch.ones_like(poison), output.add_(poison))
