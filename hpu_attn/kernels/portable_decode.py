"""Decode as static-shape tensor operations. The two paths differ only in how they fetch."""

import torch
from torch import Tensor

from hpu_attn.cache.storage import KVCache
from hpu_attn.kernels.scoring import Scoring
from hpu_attn.kernels.softmax import Partial, attend, finish, merge_rows
from hpu_attn.planning.shapes import Shape


def decode(query: Tensor, cache: KVCache, shape: Shape, index: Tensor, scoring: Scoring) -> Tensor:
    """[shape.tokens, heads, head_size] in and out."""
    layout, device = cache.layout, cache.device
    block, row, reach = shape.unpack(index)
    grouped = query.unflatten(1, (layout.num_kv_heads, -1))
    # Entries that nobody owns belong to one more row, which is dropped at the end.
    grouped = torch.cat([grouped, torch.zeros_like(grouped[:1])])
    offsets = torch.arange(layout.block_size, device=query.device)

    def fetch(stored: Tensor, entries: slice) -> Tensor:
        """[entries, kv_heads, block_size, head_size]: a view of the span, or a gathered copy."""
        blocks = stored.unflatten(0, (-1, layout.block_size))
        if entries.stop <= shape.span:
            return blocks[entries].transpose(1, 2)
        return blocks.index_select(0, block[entries]).transpose(1, 2)

    def read(entries: slice) -> Partial:
        queries = grouped.index_select(0, row[entries])
        products = device.product(queries, fetch(cache.key, entries).mT, query.dtype)
        age = reach[entries, None, None, None] - offsets
        return attend(
            scoring.logits(products, age, cache.key_scale),
            scoring.visible(age),
            lambda weights: device.weigh(weights, fetch(cache.value, entries), query.dtype),
        )

    tile = max(1, device.tile_elements // layout.block_elements)
    lanes = ((0, shape.span), (shape.span, shape.blocks))
    tiles = [
        read(slice(i, min(i + tile, end))) for start, end in lanes for i in range(start, end, tile)
    ]
    pieces = tiles[0] if len(tiles) == 1 else Partial(*map(torch.cat, zip(*tiles, strict=True)))
    merged = merge_rows(pieces, row, shape.tokens + 1)
    return finish(merged, scoring.sinks, cache.value_scale)[:-1].flatten(1, 2).to(query.dtype)
