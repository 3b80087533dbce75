"""Attention of some queries over one dense piece of keys, as a prefill and shared blocks need it.

Queries and results are [rows, kv_heads, queries, group, head_size], and K and V are
[rows, kv_heads, keys, head_size].
"""

import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels import fused_sdpa
from hpu_attn.attention.kernels.config import KernelConfig
from hpu_attn.attention.kernels.softmax import HIDDEN, NO_MAXIMUM, Partial


def keys_and_values(copies: list[Tensor], rows: int, layout: CacheLayout) -> tuple[Tensor, Tensor]:
    """View as K and V what was gathered, by slot or by block, from each of `KVCache.stored`."""
    views = [copy.view(rows, -1, *copy.shape[-2:]).transpose(1, 2) for copy in copies]
    keys = views[0]
    if layout.kv_lora_rank:
        return keys, keys[..., : layout.kv_lora_rank]
    return keys, views[1]


def with_key_scale(query: Tensor, cache: KVCache, scale: float) -> tuple[Tensor, float]:
    """Fold the scale of an FP8 cache's keys into the query, or else into the logits' `scale`."""
    if isinstance(cache.key_scale, Tensor):
        if query.dtype == torch.float16:  # It lacks the range for a very small or large scale.
            query = query.float()
        return query * cache.key_scale, scale
    return query, scale * cache.key_scale


def prepare_query(config: KernelConfig, cache: KVCache, query: Tensor) -> tuple[Tensor, float]:
    """Return the query and the scale to give to `attend`."""
    query, scale = with_key_scale(query, cache, config.scoring.scale)
    if config.uses_fused_sdpa:
        return query, scale
    return config.arithmetic.prescale(query, scale)


def attend(
    config: KernelConfig,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    mask: Tensor | None,
    distances: Tensor | None,
) -> Partial:
    """The mask is additive for FusedSDPA, and otherwise true where a key is hidden.

    Only ALiBi needs the `distances` from each query to each key.
    """
    arithmetic = config.arithmetic
    if config.uses_fused_sdpa:
        return fused_sdpa.masked(query, keys, values, mask, scale, arithmetic)

    queries_by_group = (query.shape[2], -1)
    products = arithmetic.products(query.flatten(2, 3), keys.mT).unflatten(2, queries_by_group)
    logits = config.scoring.logits(products, scale, distances)
    if mask is not None:  # Select, not add: a hidden key may give a NaN logit.
        logits = logits.masked_fill_(mask, HIDDEN)
    row_max = logits.amax(-1, keepdim=True)
    weights = arithmetic.exp_(logits.sub_(row_max))
    weights = arithmetic.as_weights(weights, query.dtype)
    row_sum = weights.sum(-1, keepdim=True, dtype=torch.float32)
    # V is not multiplied in FP8 here: a piece is too long for the range of FP8 weights.
    output = arithmetic.weigh(weights.flatten(2, 3), values.to(weights.dtype))
    return Partial(row_max.float(), row_sum, output.unflatten(2, queries_by_group) / row_sum)


def without_unseen(result: Partial) -> Partial:
    """A query that sees none of a piece's keys has averaged others' values, which may overflow."""
    sees_nothing = result.row_max < NO_MAXIMUM
    row_sum = result.row_sum.masked_fill(sees_nothing, 1)
    return Partial(result.row_max, row_sum, result.output.masked_fill(sees_nothing, 0))
