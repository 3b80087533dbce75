"""Decode as static-shape tensor operations. The two paths differ only in how they fetch."""

import torch
from torch import Tensor

from hpu_attn.cache.storage import KVCache
from hpu_attn.kernels.scoring import Scoring
from hpu_attn.kernels.softmax import attend, finish, merge_rows
from hpu_attn.planning.shapes import Shape


def decode(query: Tensor, cache: KVCache, shape: Shape, index: Tensor, scoring: Scoring) -> Tensor:
    """[shape.tokens, heads, head_size] in and out."""
    layout, device = cache.layout, cache.device
    block, row, reach = shape.unpack(index)
    grouped = query.unflatten(1, (layout.num_kv_heads, -1))
    # Entries that nobody owns belong to one more row, which is dropped at the end.
    queries = torch.cat([grouped, torch.zeros_like(grouped[:1])]).index_select(0, row)
    step = max(1, device.tile_elements // layout.block_elements)
    lanes = ((0, shape.span), (shape.span, shape.blocks))
    tiles = [slice(i, min(i + step, end)) for start, end in lanes for i in range(start, end, step)]

    def fetch(stored: Tensor, tile: slice) -> Tensor:
        """[entries, kv_heads, block_size, head_size]: a view of the span, or a gathered copy."""
        blocks = stored.unflatten(0, (-1, layout.block_size))
        if tile.stop <= shape.span:
            return blocks[tile].transpose(1, 2)
        return blocks.index_select(0, block[tile]).transpose(1, 2)

    def weigh(weights: Tensor) -> Tensor:
        return _joined(
            [device.weigh(weights[t], fetch(cache.value, t), query.dtype) for t in tiles]
        )

    products = _joined(
        [device.product(queries[t], fetch(cache.key, t).mT, query.dtype) for t in tiles]
    )
    age = reach[:, None, None, None] - torch.arange(layout.block_size, device=query.device)
    pieces = attend(scoring.logits(products, age, cache.key_scale), scoring.visible(age), weigh)
    merged = merge_rows(pieces, row, shape.tokens + 1)
    return finish(merged, scoring.sinks, cache.value_scale)[:-1].flatten(1, 2).to(query.dtype)


def _joined(tiles: list[Tensor]) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles)
