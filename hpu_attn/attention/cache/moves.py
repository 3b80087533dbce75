"""Lists of block copies, in a few fixed shapes so that graphs can hold them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.placement import Moves
from hpu_attn.attention.planning.tables import integers
from hpu_attn.config.errors import InputError

MOVE_SIZES = (2, 8, 32)  # Even, so that no swap is cut in two.


def in_fixed_sizes(moves: Moves, scratch_block: int) -> Iterator[Ints]:
    """Runs of [sources, then targets], padded with copies of the scratch block onto itself."""
    for start in range(0, len(moves.sources), MOVE_SIZES[-1]):
        run = np.array(moves)[:, start : start + MOVE_SIZES[-1]]
        size = next(size for size in MOVE_SIZES if size >= run.shape[1])
        yield _padded(run, size, scratch_block)


def checked_run(sources: Any, targets: Any, num_blocks: int) -> Ints:
    """A caller's copies as one run, padded to a power of two so that a card compiles few."""
    ids = {"sources": integers("sources", sources, 1), "targets": integers("targets", targets, 1)}
    if (count := len(ids["sources"])) != len(ids["targets"]):
        raise InputError(f"sources has {count} blocks but targets has {len(ids['targets'])}.")
    for name, own in ids.items():
        if (wrong := (own < 0) | (own >= num_blocks)).any():
            raise InputError(
                f"{name}[{wrong.argmax()}]={own[wrong.argmax()]} is out of range for a cache of "
                f"{num_blocks} blocks."
            )
    if (writes := np.bincount(ids["targets"], minlength=1)).max() > 1:
        raise InputError(f"targets has block {writes.argmax()} more than once.")
    return _padded(np.array([*ids.values()]), 1 << max(count - 1, 0).bit_length(), num_blocks)


def _padded(run: Ints, size: int, scratch_block: int) -> Ints:
    padded = np.full((2, size), scratch_block)
    padded[:, : run.shape[1]] = run
    return padded.ravel()
