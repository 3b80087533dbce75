"""What a model's layers keep in the KV cache, and which of them share memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.config.profiles import Profile


@dataclass(frozen=True)
class CacheSpec:
    """What a layer keeps of each token, and how far back it looks."""

    block_size: int
    num_kv_heads: int
    head_size: int
    dtype: torch.dtype
    window: int | None = None
    kv_lora_rank: int | None = None

    @property
    def block_bytes(self) -> int:
        """The size of K and V in one block of one layer."""
        numbers = self.num_kv_heads * self.head_size * (1 if self.kv_lora_rank else 2)
        return self.block_size * numbers * self.dtype.itemsize

    def layout(self, num_blocks: int, device: torch.device) -> CacheLayout:
        return CacheLayout(
            num_blocks,
            self.block_size,
            self.num_kv_heads,
            self.head_size,
            self.dtype,
            device,
            self.kv_lora_rank,
        )


def can_share_caches(specs: Sequence[CacheSpec]) -> bool:
    """Whether any layer could use a block that another has freed."""
    return len({replace(spec, window=None) for spec in specs}) == 1


def allocate_caches(
    specs: Mapping[str, CacheSpec],
    tables: Sequence[Sequence[str]],
    num_blocks: int,
    device: torch.device,
    profile: Profile,
) -> dict[str, KVCache]:
    """Give each layer its cache. `tables` lists the layers of each block table.

    No block id is in two tables at once, so the i-th layers of all tables have one cache.
    """
    caches: list[KVCache] = []
    by_layer = {}
    for layers in tables:
        for place, name in enumerate(layers):
            if place == len(caches):
                caches.append(KVCache(specs[name].layout(num_blocks, device), profile=profile))
            by_layer[name] = caches[place]
    return by_layer
