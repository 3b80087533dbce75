import pytest
import torch

from hpu_attn import CacheLayout, KVCache
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.pool.staging import Staging

BLOCKS, SIZE = 20, 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("sizes", [[(1, 4), (3, 4), (2, 4)], [(2, 4), (1, 8)], [(2, 4), (1, 6)]])
def test_layers_of_different_sizes_come_back_as_they_were(sizes, dtype):
    torch.manual_seed(0)
    old, new = ([KVCache(CacheLayout(BLOCKS, SIZE, *x, dtype)) for x in sizes] for _ in range(2))
    for cache, size in zip(old, sizes, strict=True):
        cache.write(*torch.randn(2, BLOCKS * SIZE, *size).bfloat16(), [*range(BLOCKS * SIZE)])
    blocks = torch.stack(Staging(old).read(range(BLOCKS))())
    assert blocks[0].numel() == len(sizes) * 2 * SIZE * max(heads * n for heads, n in sizes)
    Staging(new).write(range(BLOCKS)[::-1], blocks)
    for before, after in zip(old, new, strict=True):
        for saved, loaded in ((before.key, after.key), (before.value, after.value)):
            saved, loaded = (x.float().view(BLOCKS + 1, -1)[:BLOCKS] for x in (saved, loaded))
            assert torch.equal(loaded, saved.flip(0))
