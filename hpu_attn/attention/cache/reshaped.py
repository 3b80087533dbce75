"""The caches of layers that take turns in one memory, although their heads differ."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.cache.storage import KVCache


class ReshapedCache(KVCache):
    """One layer's keys and values, in caches that other layers use in another shape.

    A layer whose block is larger than theirs has an equal share of its KV heads in each of several.
    A layer whose block is smaller uses the start of each block. Its layout then counts the unused
    room as blocks too, so block i of the others is its block i * `block_stride`.

    Kernels read views. Writes go to the tensors themselves, since a card may lose or copy a write
    through a view. So those have rows of which each layer's token fills a whole number.
    """

    def __init__(self, layout: CacheLayout, storages: Sequence[KVCache]) -> None:
        """`layout` counts the blocks as the storages do."""
        first = storages[0]
        self._storages = tuple(storages)
        elements_per_storage = layout.block_elements // len(storages)
        self.block_stride = first.layout.block_elements // elements_per_storage
        self._rows_per_token = elements_per_storage // layout.block_size // first.layout.head_size
        self.layout = replace(layout, num_blocks=layout.num_blocks * self.block_stride)
        self._piece_layout = replace(self.layout, num_kv_heads=layout.num_kv_heads // len(storages))
        self.key_scale = first.key_scale
        self.value_scale = first.value_scale
        self.device = first.device
        self.saturated = first.saturated
        self._fp8_max = first._fp8_max

    @property
    def key(self) -> Tensor:
        [storage] = self._storages
        return self._by_token(storage.key)

    @property
    def value(self) -> Tensor:
        [storage] = self._storages
        return self._by_token(storage.value)

    @property
    def storages(self) -> tuple[KVCache, ...]:
        return self._storages

    def split_by_heads(self) -> tuple[KVCache, ...]:
        pieces = []
        for storage in self._storages:
            piece = copy(self)
            piece.layout = self._piece_layout
            piece._storages = (storage,)
            pieces.append(piece)
        return tuple(pieces)

    def read(self, slots: Tensor) -> list[Tensor]:
        keys = [self._by_token(storage.key).index_select(0, slots) for storage in self._storages]
        values = [
            self._by_token(storage.value).index_select(0, slots) for storage in self._storages
        ]
        return [torch.cat(keys, 1), torch.cat(values, 1)]

    def store_plain(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        rows = slots
        if self._rows_per_token > 1:
            offsets = torch.arange(self._rows_per_token, device=slots.device)
            rows = (slots[:, None] * self._rows_per_token + offsets).flatten()
        keys = key.chunk(len(self._storages), 1)
        values = value.chunk(len(self._storages), 1)
        shape = (len(rows), 1, -1)
        for i, storage in enumerate(self._storages):
            storage.store_plain(keys[i].reshape(shape), values[i].reshape(shape), rows)

    def _is_faster_in_groups(self, key: Tensor) -> bool:
        return False

    def _by_token(self, stored: Tensor) -> Tensor:
        return stored.view(-1, self._piece_layout.num_kv_heads, self._piece_layout.head_size)
