"""The plain cache write beside the grouped one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.tools.bench.cases import BLOCK_SIZE, DTYPES
from hpu_attn.tools.bench.harness import Harness, WrongResultError
from hpu_attn.tools.bench.results import Row


def writes(harness: Harness) -> Iterator[Row]:
    """K and V of 8 heads of size 128, as views of one projection, into consecutive slots."""
    device = harness.device.torch_device
    for dtype, tokens in product(DTYPES, [16] if harness.quick else [16, 128, 512, 2048, 8192]):
        layout = CacheLayout(
            tokens // BLOCK_SIZE + 1, BLOCK_SIZE, 8, 128, getattr(torch, dtype), device
        )
        key, value = torch.randn(tokens, 16, 128).to(device, layout.dtype).chunk(2, 1)
        slots = torch.arange(tokens, device=device) + 3
        rivals = {}
        for name, store in (("plain", KVCache.store_plain), ("grouped", KVCache.store_grouped)):
            cache = KVCache(layout)
            rivals[name] = partial(store, cache, key, value, slots)
            rivals[name]()
            if not (torch.equal(cache.key[slots], key) and torch.equal(cache.value[slots], value)):
                raise WrongResultError(f"The {name} write of {tokens} tokens stored other values.")
        ms = replace(harness, repeats=5 * harness.repeats).race(rivals)
        case = {"dtype": dtype, "tokens": tokens, "kv_heads": 8, "head_size": 128}
        yield Row.with_ratios(case, ms, "plain/grouped")
