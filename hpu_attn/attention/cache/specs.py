"""What a model's layers keep in the KV cache, and which of them share memory."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.cache.reshaped import ReshapedCache
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.planning.batch import ceil_div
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
    source: str | None = None  # the earlier layer whose cache it reads, if it keeps nothing itself

    @property
    def width(self) -> int:
        """How many numbers the keys of one token have."""
        return self.num_kv_heads * self.head_size

    @property
    def block_bytes(self) -> int:
        """The size of K and V in one block of one layer."""
        if self.source:
            return 0
        numbers = self.width * (1 if self.kv_lora_rank else 2)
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


def are_alike(specs: Iterable[CacheSpec]) -> bool:
    """Whether these layers keep the same of each token, however far back they look."""
    return len({replace(spec, window=None, source=None) for spec in specs}) == 1


def can_share_caches(specs: Collection[CacheSpec]) -> bool:
    """Whether any layer could use a block that another has freed.

    Where they differ, a full layer's block must hold a whole number of a windowed layer's blocks,
    or exactly a share of its KV heads.
    """
    if are_alike(specs):
        return True
    full = [spec for spec in specs if spec.window is None]
    windowed = [spec for spec in specs if spec.window is not None]
    if not (are_alike(full) and are_alike(windowed)) or any(spec.kv_lora_rank for spec in specs):
        return False
    if full[0].width % windowed[0].width == 0:
        return True
    shares, remainder = divmod(windowed[0].width, full[0].width)
    return remainder == 0 and windowed[0].num_kv_heads % shares == 0


def allocate_caches(
    specs: Mapping[str, CacheSpec],
    tables: Sequence[Sequence[str]],
    num_blocks: int,
    device: torch.device,
    profile: Profile,
) -> dict[str, KVCache]:
    """Give a cache to each layer without a `source`. `tables` lists the layers of each block table.

    No block id is in two tables at once, so the i-th layers of all tables have one cache.
    """
    tables = [[name for name in table if specs[name].source is None] for table in tables]
    if sum(map(bool, tables)) > 1 and not are_alike(specs.values()):
        return _allocate_for_unlike_layers(specs, tables, num_blocks, device, profile)
    caches: list[KVCache] = []
    by_layer = {}
    for layers in tables:
        for place, name in enumerate(layers):
            if place == len(caches):
                caches.append(KVCache(specs[name].layout(num_blocks, device), profile=profile))
            by_layer[name] = caches[place]
    return by_layer


def _allocate_for_unlike_layers(
    specs: Mapping[str, CacheSpec],
    tables: Sequence[Sequence[str]],
    num_blocks: int,
    device: torch.device,
    profile: Profile,
) -> dict[str, KVCache]:
    """Each storage is as large as a full layer's cache. A table's layers take them in turn."""
    full = next(spec for spec in specs.values() if spec.window is None)
    row_width = min(spec.width for spec in specs.values())
    rows_per_block = full.block_size * full.width // row_width
    layout = CacheLayout(num_blocks, rows_per_block, 1, row_width, full.dtype, device)
    storages: list[KVCache] = []
    by_layer: dict[str, KVCache] = {}
    for layers in tables:
        start = 0
        for name in layers:
            stop = start + ceil_div(specs[name].width, full.width)
            while len(storages) < stop:
                storages.append(KVCache(layout, profile=profile))
            layer_layout = specs[name].layout(num_blocks, device)
            by_layer[name] = ReshapedCache(layer_layout, storages[start:stop])
            start = stop
    return by_layer
