"""Copies whole blocks within a cache, in a few fixed shapes so that graphs can hold it."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hpu_attn.cache.storage import KVCache
from hpu_attn.planning.batch import Ints
from hpu_attn.planning.placement import Moves

MOVE_SIZES = (2, 8, 32)  # Even, so that no swap is cut in two.


def in_fixed_sizes(moves: Moves, scratch_block: int) -> Iterator[Ints]:
    """Runs of [sources, then targets], padded with copies of the scratch block onto itself."""
    for start in range(0, len(moves.sources), MOVE_SIZES[-1]):
        run = np.array(moves)[:, start : start + MOVE_SIZES[-1]]
        size = next(size for size in MOVE_SIZES if size >= run.shape[1])
        padded = np.full((2, size), scratch_block)
        padded[:, : run.shape[1]] = run
        yield padded.ravel()


def copy_blocks(cache: KVCache, run: Tensor) -> None:
    """All sources are read before any target is written, so two blocks can swap."""
    size = cache.layout.block_size
    slots = run.view(2, -1, 1) * size + torch.arange(size, device=run.device)
    sources, targets = slots[0].flatten(), slots[1].flatten()
    for stored in (cache.key, cache.value):
        cache.device.ops.move_rows(stored, targets, sources)
