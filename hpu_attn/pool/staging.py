"""Moves whole blocks between a rank's caches and the host, in two fixed shapes."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.config.errors import InputError
from hpu_attn.pool import entry
from hpu_attn.pool.store import Data

BATCH_BYTES = 2**24
_MOST_BLOCKS = 16
Physical = int | Sequence[int]  # a block in all the caches, or one in each


class Staging:
    """On the host, blocks are [blocks, layers, 2, block_size, kv_heads, head_size].

    Where layers differ, those are the sizes of the widest. A narrower layer's K or V fills the
    start of its room, and zeros the rest. Latent caches have 1 for the 2, since they hold no V.
    """

    def __init__(self, caches: Sequence[KVCache]) -> None:
        layouts = [cache.layout for cache in caches]
        layout = max(layouts, key=attrgetter("block_elements"))
        self._layout = layout
        self._device = caches[0].device
        self._caches = caches
        self._tensors_per_layer = 1 if layout.kv_lora_rank else 2
        if len({cache.layout.kv_lora_rank for cache in caches}) > 1:
            raise InputError("The KV pool cannot hold layers whose latents differ. Use no pool.")
        self._widths = [
            cache.layout.block_elements for cache in caches for _ in range(self._tensors_per_layer)
        ]
        self._is_uniform = len(set(self._widths)) == 1
        self._shape = (
            len(caches),
            self._tensors_per_layer,
            layout.block_size,
            layout.num_kv_heads,
            layout.head_size,
        )
        self.block_bytes = len(self._widths) * layout.block_elements * layout.dtype.itemsize
        self._wide = min(max(BATCH_BYTES // self.block_bytes, 1), _MOST_BLOCKS)

    def batches(self, count: int) -> Iterator[slice]:
        """Cuts `count` blocks into pieces of a bounded size, for one call to the store each."""
        return (slice(i, min(i + self._wide, count)) for i in range(0, count, self._wide))

    def empty(self, count: int) -> Tensor:
        return torch.empty((count, *self._shape), dtype=self._layout.dtype, device="cpu")

    def encode(self, key: str, layers: Tensor) -> bytearray:
        return entry.encode(key, layers)

    def decode(self, key: str, stored: Data, layers: Tensor) -> None:
        entry.decode(key, stored, layers, self._layout.kv_lora_rank)

    @torch.inference_mode()
    def read(self, physical: Sequence[Physical]) -> Callable[[], list[Tensor]]:
        """Start to copy blocks to the host. The result waits for them, in any thread."""
        packed = []
        for run in self._runs(len(physical)):
            packed.append(self._packed(physical[run]))
            self._device.runtime.launch()  # Or lazy mode would compile each number of runs.
        copies = self._device.runtime.to_host(packed, copy=False)

        def blocks_on_the_host() -> list[Tensor]:
            runs = [self._padded(run).view(-1, *self._shape) for run in copies()]
            return [block for run in runs for block in run]

        return blocks_on_the_host

    @torch.inference_mode()
    def write(self, physical: Sequence[Physical], blocks: Tensor) -> None:
        for run in self._runs(len(physical)):
            slots = self._slots(physical[run])
            staged = self._unpadded(blocks[run]).to(self._layout.device)
            parts = staged.split(self._widths, 1)
            for i, cache in enumerate(self._caches):
                shape = (-1, cache.layout.num_kv_heads, cache.layout.head_size)
                of_layer = parts[i * self._tensors_per_layer : (i + 1) * self._tensors_per_layer]
                tokens = [part.reshape(shape) for part in of_layer]
                cache.store_plain(tokens[0], tokens[-1], slots[i])
            self._device.runtime.launch()

    def warm_up(self) -> None:
        """Copies the scratch block onto itself in each shape, so that none compiles later."""
        for count in {1, self._wide}:
            physical = [self._layout.num_blocks] * count
            self.write(physical, torch.stack(self.read(physical)()))
        self._device.runtime.synchronize()

    def _packed(self, physical: Sequence[Physical]) -> Tensor:
        """A new tensor on the device, which no later step can change while it is being copied."""
        slots = self._slots(physical)
        count = len(physical)
        rows = [
            tokens.view(count, -1)
            for cache, sources in zip(self._caches, slots, strict=True)
            for tokens in cache.read(sources)
        ]
        return torch.cat(rows, 1)

    def _padded(self, packed: Tensor) -> Tensor:
        """`packed` has a row for each block, with every K and V end to end."""
        if self._is_uniform:
            return packed
        padded = packed.new_zeros(len(packed), len(self._widths), max(self._widths))
        for room, part in zip(padded.unbind(1), packed.split(self._widths, 1), strict=True):
            room[:, : part.shape[1]] = part
        return padded

    def _unpadded(self, blocks: Tensor) -> Tensor:
        if self._is_uniform:
            return blocks.flatten(1)
        rooms = blocks.flatten(3).flatten(1, 2).unbind(1)
        return torch.cat([room[:, :n] for room, n in zip(rooms, self._widths, strict=True)], 1)

    def _runs(self, count: int) -> list[slice]:
        wide = count - count % self._wide
        return [*self.batches(wide), *(slice(i, i + 1) for i in range(wide, count))]

    def _slots(self, physical: Sequence[Physical]) -> list[Tensor]:
        """For each layer. Layers with the same blocks have one upload."""
        size = self._layout.block_size
        num_layers = self._shape[0]
        table = np.broadcast_to(np.array(physical).T, (num_layers, len(physical)))
        table = table * np.array([[cache.block_stride] for cache in self._caches])
        blocks_by_layer = [tuple(blocks) for blocks in table.tolist()]
        uploaded = {}
        for blocks in set(blocks_by_layer):
            slots = np.add.outer(np.multiply(blocks, size), range(size)).ravel()
            uploaded[blocks] = torch.from_numpy(slots).to(self._layout.device)
        return [uploaded[blocks] for blocks in blocks_by_layer]
