"""Lists of block copies, in a few fixed shapes so that graphs can hold them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.placement import Moves
from hpu_attn.attention.planning.tables import integers
from hpu_attn.config.errors import InputError

MOVE_SIZES = (2, 8, 32)  # Even, so that no swap is cut in two.


def in_fixed_sizes(moves: Moves, scratch_block: int) -> Iterator[Ints]:
    """Cut the moves into runs for `KVCache.move`, each padded to one of `MOVE_SIZES`."""
    longest = MOVE_SIZES[-1]
    for start in range(0, len(moves.sources), longest):
        sources = moves.sources[start : start + longest]
        targets = moves.targets[start : start + longest]
        size = next(size for size in MOVE_SIZES if size >= len(sources))
        yield _padded_run(sources, targets, size, scratch_block)


def checked_run(sources: ArrayLike, targets: ArrayLike, num_blocks: int) -> Ints:
    """Make one run of a caller's copies, padded to a power of two so that a card compiles few."""
    source_ids = integers("sources", sources, 1)
    target_ids = integers("targets", targets, 1)
    count = len(source_ids)
    if count != len(target_ids):
        raise InputError(f"sources has {count} blocks but targets has {len(target_ids)}.")
    _check_in_range("sources", source_ids, num_blocks)
    _check_in_range("targets", target_ids, num_blocks)
    writes_by_block = np.bincount(target_ids, minlength=1)
    if writes_by_block.max() > 1:
        raise InputError(f"targets has block {writes_by_block.argmax()} more than once.")
    size = 1 << max(count - 1, 0).bit_length()
    return _padded_run(source_ids, target_ids, size, scratch_block=num_blocks)


def _check_in_range(name: str, ids: Ints, num_blocks: int) -> None:
    is_wrong = (ids < 0) | (ids >= num_blocks)
    if is_wrong.any():
        i = is_wrong.argmax()
        raise InputError(
            f"{name}[{i}]={ids[i]} is out of range for a cache of {num_blocks} blocks."
        )


def _padded_run(sources: Ints, targets: Ints, size: int, scratch_block: int) -> Ints:
    """Return the sources and then the targets. Padding copies the scratch block onto itself."""
    run = np.full((2, size), scratch_block)
    run[0, : len(sources)] = sources
    run[1, : len(targets)] = targets
    return run.ravel()
