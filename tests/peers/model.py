"""vllm-gaudi's decode, restated so that tests can count it and round as it does without a checkout.

`scripts/compare_peer.py` checks that it gives the real one's counts and the same bits.
"""

import os

import torch


def flat_pa(*, query, key_cache, value_cache, block_list, block_mapping, **others):
    """Grouped heads, and no sinks or position bias."""
    size, groups, dtype = others["block_size"], others["block_groups"], query.dtype
    kv_heads, head_size = key_cache.shape[1:]
    wide = os.environ.get("VLLM_FP32_SOFTMAX", "").lower() in ("1", "true")

    def through(matrix, x):
        return (matrix @ x.flatten(1)).view(-1, *x.shape[1:])

    keys, values = (
        others[fetch](cache.unflatten(0, (-1, size)), block_list).transpose(1, 2)[:, :, None]
        for fetch, cache in (("keys_fetch_func", key_cache), ("values_fetch_func", value_cache))
    )
    queries = through(block_mapping, query * others["scale"])
    queries = queries.view(len(queries), kv_heads, -1, 1, head_size)
    out = queries.new_empty((*queries.shape[:-1], size), dtype=torch.float32) if wide else None
    logits = torch.matmul(queries, keys.mT, out=out)
    logits += others["block_bias"].to(logits.dtype)[:, None, None, None]
    maxima = logits.amax(-1, keepdim=True)
    weights = (logits - maxima).exp().to(dtype)
    sums, weighted = weights.sum(-1, keepdim=True), weights @ values
    largest = maxima.new_full((len(query) + 1, *maxima.shape[1:]), -torch.inf)
    largest.index_reduce_(0, groups, maxima, "amax")
    shares = (maxima - largest.index_select(0, groups)).exp().to(dtype)
    sums = sums * shares
    totals = torch.maximum(through(block_mapping, through(block_mapping.T, sums)), sums)
    return through(block_mapping.T, weighted * (shares / totals)).flatten(1, 3)


def flat_pa_mla(*, key_cache, value_cache, kv_lora_rank, keys_fetch_func, **others):
    """The same over one fetch of the latents."""
    keys = keys_fetch_func(key_cache.unflatten(0, (-1, others["block_size"])), others["block_list"])
    fetches = {
        "keys_fetch_func": lambda *_: keys,
        "values_fetch_func": lambda *_: keys[..., :kv_lora_rank],
    }
    return flat_pa(key_cache=key_cache, value_cache=key_cache, **others | fetches)
