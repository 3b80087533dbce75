"""All that one forward pass reads.

The host plans these records in NumPy arrays. The pass gets the same records with a tensor on the
device for each array. Whatever else they hold, such as a shape, is a constant of the pass's graph.
"""

from typing import Generic

from typing_extensions import NamedTuple

from hpu_attn.attention.planning.batch import Array, PaddingIndex

# Each kind of cache group has a named tuple of its own, which only that kind looks into.
GroupInputs = tuple[object, ...]


class TokenInputs(NamedTuple, Generic[Array]):
    """Each field has one number for each token of the pass."""

    table_offsets: Array  # where the token table holds its id
    positions: Array
    step_indices: Array  # which of the step's tokens it is, and so its row in the step's buffers


class PassInputs(NamedTuple, Generic[Array]):
    tokens: TokenInputs[Array]
    groups: tuple[GroupInputs, ...]  # one for each cache group
    # It is None if the pass is cut, or if its tokens are those of its parts, end to end. A token of
    # the pass that is padding takes one more result, after those of the parts.
    padding: PaddingIndex[Array] | None = None
    lags: Array | None = None  # With a drafter, the pass finds each token's on the device.
