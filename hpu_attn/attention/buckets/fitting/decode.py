"""What each decode bucket would cost each step, by the rules of `planning.paths`."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.covering import most_shared_blocks
from hpu_attn.attention.buckets.fitting.needs import Needs
from hpu_attn.attention.buckets.fitting.search import Problem, Sizes
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning import padding
from hpu_attn.attention.planning.batch import Ints, Mask, ceil_div
from hpu_attn.attention.planning.decode import CONTIGUOUS, GATHER, DecodeShape
from hpu_attn.attention.planning.step_time import StepTime

# Rows cost little, and round numbers of them fill tiles and serve more steps than were sampled.
_ROWS = np.append(1 << np.arange(8), np.unique(np.outer(1 << np.arange(6, 24), [4, 5, 6, 7])))


class DecodeSizes(NamedTuple):
    """The fields of some `DecodeShape`s, as arrays."""

    rows: Ints
    sliced: Ints
    gathered: Ints
    queries: Ints
    shared: Ints

    @property
    def tokens(self) -> Ints:
        return self.rows * self.queries

    def shapes(self) -> list[DecodeShape]:
        return [DecodeShape(*fields) for fields in np.array(self).T.tolist()]


class Decodes:
    """The decodes of some steps.

    Args:
        holes: for each step, those of its span for each block in use.
        covering: buckets that hold any step, if it is split. They tell the paths and widths.
    """

    def __init__(
        self,
        needs: Needs,
        holes: np.ndarray,
        limits: Limits,
        time: StepTime,
        covering: Sequence[DecodeShape],
    ) -> None:
        self.needs = needs
        self._limits = limits
        self._time = time
        self._paths = {shape.path for shape in covering}
        self._widths = np.array(sorted({shape.queries for shape in covering}))
        self.queries = self._width_for(needs.longest_chunk)
        in_use = needs.distinct_blocks
        self._spans = np.minimum(in_use + in_use * holes, limits.num_blocks).astype(np.int64)

    def exact(self) -> list[DecodeSizes]:
        """Give each step's shape on each path, with and without shared blocks."""
        needs = self.needs
        none = np.zeros_like(needs.sequences)
        repeats = needs.shared_reads - needs.shared_blocks
        private = np.maximum(needs.private_blocks, needs.sequences)
        layouts = []
        if GATHER in self._paths:
            layouts.append((none, private + needs.shared_reads, none))
            layouts.append((none, private, needs.shared_blocks))
        if CONTIGUOUS in self._paths:
            layouts.append((self._spans, repeats, none))
            layouts.append((self._spans, none, needs.shared_blocks))
        return [
            DecodeSizes(needs.sequences, sliced, gathered, self.queries, shared)
            for sliced, gathered, shared in layouts
        ]

    def least_times(self) -> np.ndarray:
        return np.min([self._time.decode(*sizes) for sizes in self.exact()], axis=0)

    @cached_property
    def better_slices(self) -> Mask:
        """Marks the steps whose quickest exact shape is a slice."""
        exact = self.exact()
        quickest = np.argmin([self._time.decode(*sizes) for sizes in exact], axis=0)
        return np.choose(quickest, [sizes.sliced > 0 for sizes in exact])

    def within_limits(self, sizes: DecodeSizes) -> DecodeSizes:
        """Do as `Limits.cut_decode`, and leave no mask too large."""
        limits = self._limits
        # A search moves each size up and down, so a width goes back to the nearest.
        nearest = np.abs(np.log(sizes.queries.clip(min=1)[:, None] / self._widths)).argmin(1)
        queries = self._widths[nearest]
        most_rows = [limits.in_rows(width).decode_tokens for width in self._widths.tolist()]
        rows = np.minimum(_ROWS[_ROWS.searchsorted(sizes.rows)], np.array(most_rows)[nearest])
        sliced = sizes.sliced.clip(max=limits.num_blocks)
        gathered = np.minimum(sizes.gathered, rows * limits.blocks_per_sequence)
        gathered = np.minimum(gathered, limits.num_blocks - sliced)
        shared = sizes.shared.clip(max=limits.num_blocks)
        shared = np.minimum(shared, most_shared_blocks(rows * queries, limits))
        return DecodeSizes(rows, sliced, gathered, queries, shared)

    def fit(self, sizes: DecodeSizes) -> Mask:
        """Mark [steps, buckets]. Each shared block is taken to have the mean number of readers."""
        needs = self.needs
        fits = sizes.rows >= needs.sequences[:, None]
        if len(self._widths) > 1:
            fits &= sizes.queries >= self.queries[:, None]
        holds_span = sizes.sliced >= self._spans[:, None]
        holds_private = holds_span | (sizes.gathered >= needs.private_blocks[:, None])
        shares = np.flatnonzero(needs.shared_blocks)
        # A step that shares nothing takes no bucket that both slices and gathers.
        holds = holds_private & (sizes.sliced * sizes.gathered == 0)
        shared_blocks = needs.shared_blocks[shares, None].astype(np.float32)
        readers = needs.shared_reads[shares, None].astype(np.float32) / shared_blocks
        left_over = np.maximum(shared_blocks - sizes.shared.astype(np.float32), 0)
        beside_slice = left_over * (readers - 1)
        without_slice = left_over * readers + needs.private_blocks[shares, None].astype(np.float32)
        holds[shares] = sizes.gathered >= np.where(holds_span[shares], beside_slice, without_slice)
        return fits & holds

    def times_when_split(self, covering: Sequence[DecodeShape]) -> np.ndarray:
        reads = self.needs.private_blocks + self.needs.shared_reads
        parts = ceil_div(reads.clip(min=1), self._limits.num_blocks)
        return parts * (max(map(self._time.of_part, covering)) + self._time.part_launch)

    def _width_for(self, longest_chunks: Ints) -> Ints:
        places = self._widths.searchsorted(longest_chunks)
        return self._widths[places.clip(max=len(self._widths) - 1)]


class DecodeParts(Problem):
    """The search for attention's own decode graphs, beside the `required` ones."""

    def __init__(
        self,
        decodes: Decodes,
        time: StepTime,
        weights: np.ndarray,
        step_times: np.ndarray,
        required: Sequence[DecodeShape],
    ) -> None:
        self._decodes = decodes
        self._time = time
        self.weights = weights
        self.step_times = step_times
        self.least_times = self._least_times()
        in_required = self.times(np.array([astuple(shape) for shape in required])).min(axis=1)
        self.other_times = np.minimum(in_required, self._times_when_split(required))

    def exact(self) -> Sizes:
        sizes = np.vstack([np.array(sizes).T for sizes in self._decodes.exact()])
        return sizes[sizes[:, 0] > 0]

    def usable(self, sizes: Sizes) -> Sizes:
        return np.array(self._decodes.within_limits(DecodeSizes(*sizes.T))).T

    def times(self, sizes: Sizes) -> np.ndarray:
        buckets = DecodeSizes(*sizes.T)
        return np.where(self._fit(buckets), self._time.decode(*buckets), np.inf)

    def _fit(self, buckets: DecodeSizes) -> Mask:
        """A step that shares nothing gets a bucket of its better path, without shared blocks."""
        has_shared = self._decodes.needs.shared_blocks[:, None] > 0
        is_on_better_path = (buckets.sliced > 0) == self._decodes.better_slices[:, None]
        suits = has_shared | (is_on_better_path & (buckets.shared == 0))
        suits &= buckets.queries == self._decodes.queries[:, None]
        return self._decodes.fit(buckets) & suits

    def _least_times(self) -> np.ndarray:
        return self._decodes.least_times()

    def _times_when_split(self, covering: Sequence[DecodeShape]) -> np.ndarray:
        return self._decodes.times_when_split(covering)


class WholeDecodes(DecodeParts):
    """The search for whole graphs of plain decodes, which pay for their padded tokens too."""

    def times(self, sizes: Sizes) -> np.ndarray:
        buckets = DecodeSizes(*sizes.T)
        needs = self._decodes.needs
        times = self._time.card.outside_attention(buckets.tokens) + self._time.decode(*buckets)
        is_snug = buckets.rows <= padding.most_rows(needs.sequences)[:, None]
        times = np.where(is_snug, times, times * (1 + padding.PRICE_OF_EMPTY_ROWS))
        fits = self._fit(buckets)
        fits &= buckets.tokens <= padding.most_tokens(needs.tokens, 0)[:, None]
        return np.where(fits, times, np.inf)

    def _least_times(self) -> np.ndarray:
        tokens = self._decodes.needs.tokens
        return super()._least_times() + self._time.card.outside_attention(tokens)

    def _times_when_split(self, covering: Sequence[DecodeShape]) -> np.ndarray:
        card = self._time.card
        outside = card.outside_attention(self._decodes.needs.tokens) + card.cuts(0)
        return (super()._times_when_split(covering) + outside) * (1 + padding.PRICE_OF_EMPTY_ROWS)
