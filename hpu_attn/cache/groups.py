"""A model's KV cache: a list of groups of layers, each with its own spec."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from hpu_attn.cache.layout import CacheLayout
from hpu_attn.cache.storage import KVCache
from hpu_attn.profiles import Profile


@dataclass(frozen=True)
class CacheSpec:
    """What a layer keeps of each token, and how far back it looks."""

    block_size: int
    num_kv_heads: int
    head_size: int
    dtype: torch.dtype
    window: int | None = None

    @property
    def block_bytes(self) -> int:
        """Of K and V in one block of one layer."""
        return 2 * self.block_size * self.num_kv_heads * self.head_size * self.dtype.itemsize


@dataclass(frozen=True)
class CacheGroup:
    spec: CacheSpec
    caches: Mapping[str, KVCache]  # by layer


def allocate_groups(
    specs: Mapping[str, CacheSpec], num_blocks: int, device: torch.device, profile: Profile
) -> list[CacheGroup]:
    """One group for each distinct spec among the layers'."""
    groups = []
    for spec in dict.fromkeys(specs.values()):
        sizes = num_blocks, spec.block_size, spec.num_kv_heads, spec.head_size
        layout = CacheLayout(*sizes, spec.dtype, device)
        layers = (name for name, own in specs.items() if own == spec)
        groups.append(CacheGroup(spec, {name: KVCache(layout, profile=profile) for name in layers}))
    return groups
