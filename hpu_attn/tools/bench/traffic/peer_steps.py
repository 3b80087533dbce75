"""The forward passes and block moves into which vllm-gaudi (091bbadd) turns a step.

`scripts/compare_peer.py` holds them against those that a checkout of it makes.
"""

from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch, Ints, ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.tools.bench import peer_buckets

_MERGED_CONTEXT_STEP = 32  # A merged pass pads its context to a multiple of so many blocks.
_DEFRAG_THRESHOLD = 32
_MOVE_SIZES = (8, 16, 32, 64, 128, 256, 512)


class PeerFlags(NamedTuple):
    """The contiguous path turns prefix caching off, so the two are never both true."""

    prefix_caching: bool = True
    contiguous: bool = False
    merged_prefill: bool = False


class PromptPass(NamedTuple):
    sequences: list[int]  # indices into the step's batch
    tokens: int  # with padding
    context_blocks: int  # with padding


class PeerBuckets:
    """A step's decodes take one pass. Each prompt takes another, unless it can be merged."""

    def __init__(self, limits: Limits, flags: PeerFlags) -> None:
        self._flags = flags
        self._decode_sizes = peer_buckets.decode_sizes(limits, flags.contiguous)
        self._prompt_sizes = peer_buckets.prompt_sizes(limits)
        self._merged_sizes = peer_buckets.merged_sizes(limits)

    def decode_pass(self, batch: Batch) -> DecodeShape | None:
        """The batch has physical blocks. A shared one is gathered for each of its readers."""
        is_decode = batch.query_lens == 1
        if not is_decode.any():
            return None
        blocks = batch.blocks[is_decode.repeat(ceil_div(batch.seq_lens, batch.block_size))]
        num_decodes = int(is_decode.sum())
        if self._flags.contiguous:
            rows, sliced = _first_fit(self._decode_sizes, num_decodes, int(blocks.max()) + 1)
            return DecodeShape(rows, sliced, gathered=0)
        rows, gathered = _first_fit(self._decode_sizes, num_decodes, len(blocks))
        return DecodeShape(rows, sliced=0, gathered=gathered)

    def prompt_passes(self, batch: Batch) -> list[PromptPass]:
        """Only prompts without cached context are merged, and only if they are neighbours.

        We take it that they all are, which is the best order for vllm-gaudi.
        """
        is_prompt = batch.query_lens > 1
        is_merged = is_prompt & (batch.context_lens == 0) & self._flags.merged_prefill
        groups = [[i] for i in np.flatnonzero(is_prompt & ~is_merged).tolist()]
        if is_merged.any():
            groups.append(np.flatnonzero(is_merged).tolist())
        return [self._padded(batch, sequences) for sequences in groups]

    def _padded(self, batch: Batch, sequences: list[int]) -> PromptPass:
        tokens = int(batch.query_lens[sequences].sum())
        blocks = int(ceil_div(batch.context_lens[sequences], batch.block_size).sum())
        if self._flags.merged_prefill:
            tokens = next(size for size in self._merged_sizes if size >= tokens)
            blocks = ceil_div(blocks, _MERGED_CONTEXT_STEP) * _MERGED_CONTEXT_STEP
        else:
            tokens, blocks = _first_fit(self._prompt_sizes, tokens, blocks)
        return PromptPass(sequences, tokens, blocks)


class Defragmenter:
    """Moves the highest blocks into the lowest holes, once there are more than a few."""

    def __init__(self, num_blocks: int) -> None:
        self.physical = np.arange(num_blocks)  # by the scheduler's id
        self._id_at = np.arange(num_blocks)  # by physical block

    def arrange(self, blocks_in_use: Ints) -> int:
        """Update `physical` for a step, and return how many blocks are copied, with padding."""
        used = np.sort(self.physical[blocks_in_use])
        if used[-1] - _DEFRAG_THRESHOLD <= len(used):
            return 0
        holes = np.setdiff1d(np.arange(1, used[-1]), used, assume_unique=True)  # 0 is never used.
        most = min(len(used), len(holes), _MOVE_SIZES[-1])
        highest = used[::-1][:most]
        count = int(np.count_nonzero(holes[:most] < highest))
        sources = np.append(highest[:count], holes[:count])
        targets = np.append(holes[:count], highest[:count])
        ids = self._id_at[sources]
        self.physical[ids] = targets
        self._id_at[targets] = ids
        return next(size for size in _MOVE_SIZES if size >= count)


def _first_fit(sizes: list[tuple[int, int]], tokens: int, blocks: int) -> tuple[int, int]:
    return next(size for size in sizes if size[0] >= tokens and size[1] >= blocks)
