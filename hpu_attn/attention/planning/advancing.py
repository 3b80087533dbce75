"""Derives a decode's next index from its last one, without a look at any block table."""

import numpy as np

from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.decode import DecodeIndex, DecodeShape, SharedIndex


def one_token_later(
    shape: DecodeShape, index: DecodeIndex[Ints], rows: Ints, blocks: Ints
) -> DecodeIndex[Ints] | None:
    """Return the index for the step in which each row, of one query, decodes one more token.

    With that token, row `rows[i]` begins the new block `blocks[i]`, which no other row reads.
    The result is None if the shape has no room for those blocks.
    """
    shared = index.shared
    if shared:
        shared = SharedIndex(shared.blocks, _incremented(shared.query_offsets))
    offsets = _incremented(index.query_offsets)
    if len(rows) == 0:
        return DecodeIndex(index.gathered_blocks, index.rows, offsets, shared)

    # A block within the slice has the entry of its own number. The others are gathered.
    entries = blocks.copy()
    gathered_blocks = index.gathered_blocks
    outside = (blocks >= shape.sliced).nonzero()[0]
    if len(outside):
        num_gathered = np.count_nonzero(offsets[shape.sliced :] >= 0)
        if num_gathered + len(outside) > shape.gathered:
            return None
        places = np.arange(num_gathered, num_gathered + len(outside))
        gathered_blocks = gathered_blocks.copy()
        gathered_blocks[places] = blocks[outside]
        entries[outside] = shape.sliced + places
    entry_rows = index.rows.copy()
    entry_rows[entries] = rows
    offsets[entries] = 0
    return DecodeIndex(gathered_blocks, entry_rows, offsets, shared)


def _incremented(query_offsets: Ints) -> Ints:
    """A negative offset marks padding, and stays."""
    return query_offsets + (query_offsets >= 0)
