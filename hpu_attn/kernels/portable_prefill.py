"""Prefill over paged context as static-shape tensor operations, one tile at a time."""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from hpu_attn.cache.storage import KVCache
from hpu_attn.device.base import MaskedAttention
from hpu_attn.kernels.scoring import Scoring
from hpu_attn.kernels.softmax import Partial, attend, finish, merge_pair
from hpu_attn.planning.batch import Ints
from hpu_attn.planning.shapes import Shape


def prefill(
    query: Tensor,
    cache: KVCache,
    shape: Shape,
    index: Tensor,
    scoring: Scoring,
    host_index: Ints | None = None,
) -> Tensor:
    """[shape.tokens, heads, head_size] in and out.

    `host_index` lets it skip the tiles that are wholly masked. A graph cannot: it serves every
    index of its shape.
    """
    layout, device = cache.layout, cache.device
    if device.masked_attention and scoring.is_plain:
        return _prefill_by(device.masked_attention, query, cache, shape, index, scoring)
    size = layout.block_size
    blocks, first, own = shape.unpack(index)
    # A tile's logits, heads x queries x keys, fill the device's tile.
    tile_queries = min(shape.tokens, max(1, math.isqrt(device.tile_elements // query.shape[1])))
    tile_blocks = max(1, device.tile_elements // (query.shape[1] * tile_queries * size))

    def by_head(multiply: Callable[..., Tensor], left: Tensor, right: Tensor) -> Tensor:
        """[queries, kv_heads, group, k] @ [kv_heads, k, j], as one matrix per KV head."""
        rows = left.transpose(0, 1).flatten(1, 2)
        result = multiply(rows[:, None], right[:, None], query.dtype)[:, 0]
        return result.unflatten(1, (len(left), -1)).transpose(0, 1)

    def read(queries: slice, start: int, stop: int) -> Partial:
        keys, values = (_gather(x, blocks[start:stop], size) for x in (cache.key, cache.value))
        slots = torch.arange(start * size, stop * size, device=query.device)
        age = own[queries, None, None, None] - slots
        grouped = query[queries].unflatten(1, (layout.num_kv_heads, -1))
        products = by_head(device.product, grouped, keys.mT)
        return attend(
            scoring.logits(products, age, cache.key_scale),
            scoring.visible(age) & (slots >= first[queries, None, None, None]),
            lambda weights: by_head(device.weigh, weights, values),
        )

    outputs = []
    for at in range(0, shape.tokens, tile_queries):
        queries = slice(at, at + tile_queries)
        seen = _blocks_seen(shape, host_index, queries, size, scoring.window)
        pieces = (read(queries, i, min(i + tile_blocks, seen.stop)) for i in seen[::tile_blocks])
        output = finish(reduce(merge_pair, pieces), scoring.sinks, cache.value_scale)
        outputs.append(output.flatten(1, 2).to(query.dtype))
    return torch.cat(outputs)


def _gather(stored: Tensor, blocks: Tensor, size: int) -> Tensor:
    """[kv_heads, slots, head_size]"""
    return stored.unflatten(0, (-1, size)).index_select(0, blocks).flatten(0, 1).transpose(0, 1)


def _blocks_seen(
    shape: Shape, host_index: Ints | None, queries: slice, size: int, window: int | None
) -> range:
    if host_index is None:
        return range(shape.gathered)
    _, first, own = shape.unpack(host_index)
    start, last = int(first[queries][0]), int(own[queries].max())
    if window is not None:
        start = max(start, int(own[queries][0]) - window + 1)
    return range(start // size, max(last, start) // size + 1)


def _prefill_by(
    attention: MaskedAttention,
    query: Tensor,
    cache: KVCache,
    shape: Shape,
    index: Tensor,
    scoring: Scoring,
) -> Tensor:
    """Prefill through the device's own attention, which adds its mask where we would select."""
    size = cache.layout.block_size
    blocks, first, own = shape.unpack(index)
    keys, values = (_gather(x, blocks, size).to(query.dtype) for x in (cache.key, cache.value))
    slots = torch.arange(shape.gathered * size, device=query.device)
    visible = scoring.visible(own[:, None] - slots) & (slots >= first[:, None])
    # An added mask would let a bad key reach every query. Hide it, then spoil those that see it.
    # A key is bad if its logits could overflow, which takes in NaN and Inf.
    sound = keys.abs().amax((0, 2)).float() < 1e18
    keys = torch.where(sound[:, None], keys, 0)
    intact = (~(visible & ~sound).any(-1)).to(query.dtype)[:, None, None]
    padding = own < 0
    visible = visible | padding[:, None]  # A row with no visible key would be NaN.
    scale = scoring.scale * cache.key_scale
    output = attention(query.transpose(0, 1), keys, values, visible, scale).transpose(0, 1)
    # 0 / 0 is the NaN, since hpu_backend cuts a graph in two at a NaN constant.
    output = output * cache.value_scale * intact / intact
    return torch.where(padding[:, None, None], 0, output)
