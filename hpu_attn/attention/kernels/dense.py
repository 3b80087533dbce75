"""Attention of some queries over one dense piece of keys, as a prefill and shared blocks need it.

Queries and results are [rows, kv_heads, queries, group, head_size], and K and V are
[rows, kv_heads, keys, head_size].
"""

import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels import fused_sdpa
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.prefill_masks import uses_fused_sdpa
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.kernels.softmax import HIDDEN, Partial


def factors(copies: list[Tensor], rows: int, layout: CacheLayout) -> tuple[Tensor, Tensor]:
    """K and V, from a copy of the rows' slots or blocks out of each of a cache's `stored`."""
    keys, *others = (x.view(rows, -1, *x.shape[-2:]).transpose(1, 2) for x in copies)
    return keys, others[0] if others else keys[..., : layout.value_size]


def with_key_scale(query: Tensor, cache: KVCache, scoring: Scoring) -> tuple[Tensor, float]:
    """The query and the scale of its products with the stored keys."""
    if isinstance(cache.key_scale, Tensor):
        if query.dtype == torch.float16:  # It lacks the range for a very small or large scale.
            query = query.float()
        return query * cache.key_scale, scoring.scale
    return query, scoring.scale * cache.key_scale


def as_factor(
    query: Tensor, cache: KVCache, scoring: Scoring, arithmetic: Arithmetic
) -> tuple[Tensor, float]:
    """The query and the scale for `attend`."""
    query, scale = with_key_scale(query, cache, scoring)
    fused = uses_fused_sdpa(cache.layout, scoring, arithmetic)
    return (query, scale) if fused else arithmetic.as_factor(query, scale)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    distances: Tensor | None,
    scale: float,
    layout: CacheLayout,
    scoring: Scoring,
    arithmetic: Arithmetic,
) -> Partial:
    """The mask is in the form of `prefill_masks.as_mask`. Only ALiBi needs the distances."""
    if uses_fused_sdpa(layout, scoring, arithmetic):
        return fused_sdpa.masked(query, keys, values, mask, scale, arithmetic)
    by_query = (query.shape[2], -1)
    products = arithmetic.products(query.flatten(2, 3), keys.mT).unflatten(2, by_query)
    logits = scoring.logits(products, scale, distances)
    if mask is not None:  # Select, not add: a hidden key may give a NaN logit.
        logits = logits.masked_fill_(mask, HIDDEN)
    row_max = logits.amax(-1, keepdim=True)
    weights = arithmetic.as_weights(arithmetic.exp_(logits.sub_(row_max)), query.dtype)
    row_sum = weights.sum(-1, keepdim=True, dtype=torch.float32)
    # V is not multiplied in FP8 here: a piece is too long for the range of FP8 weights.
    output = arithmetic.weigh(weights.flatten(2, 3), values.to(weights.dtype))
    return Partial(row_max.float(), row_sum, output.unflatten(2, by_query) / row_sum)
