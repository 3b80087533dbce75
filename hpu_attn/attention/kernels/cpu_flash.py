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
    """In float32. The `mask` is added, so it may hide only padding, which repeats a visible key."""
    # K and V are read once for each block of queries, which is quicker with a head's side by side.
    query, keys, values = (x.contiguous().float() for x in (query.transpose(1, 2), keys, values))
    if scale < TINY:  # It scales the -inf of a hidden key too.
        query, scale = query * scale, 1.0
    output, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        query.flatten(2, 3).transpose(1, 2),
        keys,
        values,
        is_causal=causal,
        attn_mask=None if mask is None else mask[:, :, 0].float(),
        scale=scale,
    )
    output, lse = (x.unflatten(1, query.shape[2:4]).transpose(2, 3) for x in (output, lse))
    # Zero times a finite number is zero, and times anything else is NaN.
    bad_keys = keys.sum(-1, keepdim=True) * 0
    seen = bad_keys.cumsum(2) if causal else bad_keys.sum(2, keepdim=True)
    poison = (seen + query.sum(-1).transpose(1, 2) * 0 + lse * 0)[..., None]
    return Partial(lse[..., None] + poison, torch.ones_like(poison), output.add_(poison))
