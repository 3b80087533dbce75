"""Decode as static-shape tensor operations. The two paths differ only in how they fetch."""

from collections.abc import Sequence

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
    # No temporary outgrows the device's tile: neither fetched blocks nor a stretch's logits.
    per_fetch = max(1, device.tile_elements // layout.block_elements)
    per_stretch = max(1, device.tile_elements // (2 * query.shape[1] * layout.block_size))

    def read(start: int, stop: int) -> Partial:
        entries = slice(start, stop)

        def fetch(stored: Tensor, tile: slice) -> Tensor:
            """[entries, kv_heads, block_size, size]: a view of the span, or a gathered copy."""
            blocks = stored.unflatten(0, (-1, layout.block_size))
            if stop <= shape.span:
                return blocks[entries][tile].transpose(1, 2)
            return blocks.index_select(0, block[entries][tile]).transpose(1, 2)

        def weigh(weights: Tensor) -> Tensor:
            return _joined(
                [device.weigh(weights[t], fetch(cache.value, t), query.dtype) for t in tiles]
            )

        tiles = [slice(i, i + per_fetch) for i in range(0, stop - start, per_fetch)]
        queries = grouped.index_select(0, row[entries])
        products = _joined(
            [device.product(queries[t], fetch(cache.key, t).mT, query.dtype) for t in tiles]
        )
        age = reach[entries, None, None, None] - torch.arange(
            layout.block_size, device=query.device
        )
        return attend(scoring.logits(products, age, cache.key_scale), scoring.visible(age), weigh)

    stretches = [
        read(i, min(i + per_stretch, end))
        for start, end in ((0, shape.span), (shape.span, shape.blocks))
        for i in range(start, end, per_stretch)
    ]
    merged = merge_rows(Partial(*map(_joined, zip(*stretches, strict=True))), row, shape.tokens + 1)
    return finish(merged, scoring.sinks, cache.value_scale)[:-1].flatten(1, 2).to(query.dtype)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
