"""The CPU's compiled cache write stores what the tensor program does."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hpu_attn import CacheLayout, KVCache
from tests.scenes import FLOATS


@pytest.mark.parametrize("dtype", FLOATS)
def test_it_stores_the_same_numbers_also_where_a_value_is_not_finite(dtype):
    joined = torch.randn(6, 3, 2, 19, generator=torch.Generator().manual_seed(0)).to(dtype)
    _, key, value = joined.unbind(1)
    value[1, 0, 18] = math.inf
    value[2, 1, 0] = math.nan
    value[3, 1, 7] = -torch.finfo(dtype).max
    key[4, 0, 3] = -math.inf
    slots = torch.tensor([5, 0, 7, 2, 3, 8])
    compiled, plain = (KVCache(CacheLayout(2, 4, 2, 19, dtype)) for _ in range(2))
    compiled.store(key, value, slots)
    with FlopCounterMode(display=False):  # Whatever watches operators gets the tensor program.
        plain.store(key, value, slots)
    assert compiled.key[0, 0].isnan().all()
    torch.testing.assert_close(compiled.stored, plain.stored, rtol=0, atol=0, equal_nan=True)


def test_a_slot_outside_the_cache_is_refused_and_nothing_is_written():
    cache = KVCache(CacheLayout(2, 4, 1, 8, torch.float32))
    with pytest.raises(IndexError, match="Slot 12 is outside"):
        cache.store(torch.ones(2, 1, 8), torch.ones(2, 1, 8), torch.tensor([0, 12]))
    assert not cache.key.any()
