"""A model's KV cache: which layers share a plan, and which share memory."""

import math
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
        """Of K and V in one block of one layer."""
        numbers = self.num_kv_heads * self.head_size * (1 if self.kv_lora_rank else 2)
        return self.block_size * numbers * self.dtype.itemsize


@dataclass(frozen=True)
class CacheGroup:
    """Layers that have one block table and one window, and so one plan."""

    table: int  # which of a sequence's block tables
    window: int | None
    layers: tuple[str, ...]


def can_share_caches(specs: Sequence[CacheSpec]) -> bool:
    """Whether any layer could use a block that another has freed."""
    return len({replace(spec, window=None) for spec in specs}) == 1


def groups_of(specs: Mapping[str, CacheSpec], tables: Sequence[Sequence[str]]) -> list[CacheGroup]:
    """`tables` lists the layers of each block table. The widest window comes first."""
    groups = [
        CacheGroup(table, window, tuple(name for name in layers if specs[name].window == window))
        for table, layers in enumerate(tables)
        for window in dict.fromkeys(specs[name].window for name in layers)
    ]
    return sorted(groups, key=lambda group: -(group.window or math.inf))


def allocate_caches(
    specs: Mapping[str, CacheSpec],
    tables: Sequence[Sequence[str]],
    num_blocks: int,
    device: torch.device,
    profile: Profile,
) -> dict[str, KVCache]:
    """By layer. No block id is in two tables at once, so the i-th layers of all have one cache."""
    places = {name: i for layers in tables for i, name in enumerate(layers)}
    caches = {}
    for place, spec in {places[name]: spec for name, spec in specs.items()}.items():
        sizes = num_blocks, spec.block_size, spec.num_kv_heads, spec.head_size
        caches[place] = KVCache(
            CacheLayout(*sizes, spec.dtype, device, spec.kv_lora_rank), profile=profile
        )
    return {name: caches[places[name]] for name in specs}
