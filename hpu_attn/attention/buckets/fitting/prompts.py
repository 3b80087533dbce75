"""What each of attention's graphs for prompts would cost each step.

This is an estimate of what `planning.packing` does. A step's chunks are put into groups, and each
group takes one bucket as often as it needs to.
"""

from collections.abc import Sequence

import numpy as np

from hpu_attn.attention.buckets.fitting.needs import Needs, selected
from hpu_attn.attention.buckets.fitting.samples import Sample
from hpu_attn.attention.buckets.fitting.search import Problem, Sizes
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Ints, Mask, ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.packing import PromptSizes
from hpu_attn.attention.planning.prefill import LARGEST_TILE, PrefillShape
from hpu_attn.attention.planning.shapes import Shape
from hpu_attn.attention.planning.step_time import StepTime

_MOST_SHARED_PAIRS = 2**25  # The mask of chunks that lie end to end is held whole.
_MOST_GATHERING_PAIRS = 2**21  # The logits of such a decode are held whole.
_MOST_GATHERING_QUERIES = 32
_QUERY_STEP = 16
_LONG_CHUNK = 512  # Such a chunk may be worth a call of its own.


def shapes_of(sizes: PromptSizes) -> list[Shape]:
    shapes: list[Shape] = []
    for rows, queries, context, gathered, shared, packed in np.array(sizes).T.tolist():
        if gathered or shared:
            shapes.append(DecodeShape(rows, 0, gathered, queries, shared))
        else:
            shapes.append(PrefillShape(rows, queries, context, bool(packed)))
    return shapes


def exact_sizes(needs: Needs) -> list[PromptSizes]:
    """Give each step's shape as a prefill, as a packed one, and with all its blocks shared."""
    none = np.zeros_like(needs.tokens)
    one = np.sign(needs.tokens)
    context = needs.longest_context
    return [
        PromptSizes(needs.sequences, needs.longest_chunk, context, none, none, none),
        PromptSizes(one, needs.keys - context, context, none, none, one),
        PromptSizes(needs.tokens, one, none, none, needs.distinct_blocks, none),
    ]


def least_times(needs: Needs, time: StepTime) -> np.ndarray:
    """The time of each step's chunks in one call without padding."""
    return np.min([sizes.times(time) for sizes in exact_sizes(needs)], axis=0)


def within_limits(sizes: PromptSizes, limits: Limits) -> tuple[PromptSizes, Mask]:
    """Do as `Limits.cut_prompt`, and mark the buckets that do not take too much memory."""
    is_prefill = sizes.is_prefill
    in_steps = ceil_div(sizes.queries, _QUERY_STEP) * _QUERY_STEP
    queries = np.where(is_prefill, in_steps, sizes.queries)
    queries = np.where(sizes.shared > 0, 1, queries).clip(min=1)
    packed = sizes.packed.clip(max=1)
    queries = np.minimum(
        queries, np.where(packed, limits.max_num_batched_tokens, limits.longest_chunk)
    )
    rows = np.minimum(sizes.rows, -(-limits.max_num_batched_tokens // queries))
    rows = np.where(is_prefill, rows.clip(max=limits.max_num_seqs), rows)
    rows = np.where(packed, 1, rows)
    context = sizes.context.clip(max=limits.longest_sequence - 1)
    gathered = sizes.gathered.clip(max=limits.num_blocks)
    shared = sizes.shared.clip(max=limits.num_blocks)

    is_small = rows * context <= limits.longest_sequence
    is_small &= (context == 0) | (rows == 1) | (rows * queries <= LARGEST_TILE)
    is_small &= rows * shared * limits.block_size <= _MOST_SHARED_PAIRS
    is_small &= gathered * queries * limits.block_size <= _MOST_GATHERING_PAIRS
    is_small &= packed * queries * (context + queries // 2) <= _MOST_SHARED_PAIRS
    return PromptSizes(rows, queries, context, gathered, shared, packed), is_small


def fit_whole(needs: Needs, sizes: PromptSizes) -> Mask:
    """Mark [steps, buckets], as `PromptChunks.fit_whole` would."""
    step = selected(needs, np.s_[:, None])
    in_rows = (sizes.rows >= step.sequences) & (sizes.queries >= step.longest_chunk)
    in_rows &= sizes.context >= step.longest_context
    end_to_end = (sizes.rows >= step.tokens) & (sizes.shared >= step.distinct_blocks)
    fits = np.where(sizes.is_prefill, in_rows, end_to_end)
    packed = sizes.packed > 0
    before_queries = np.minimum(step.longest_context, sizes.context[packed])
    fits[:, packed] = sizes.queries[packed] >= step.keys - before_queries
    return fits


class PromptParts(Problem):
    """The search for attention's own graphs for prompts, beside the `required` one."""

    def __init__(
        self,
        samples: Sequence[Sample],
        window: int | None,
        limits: Limits,
        time: StepTime,
        weights: np.ndarray,
        step_times: np.ndarray,
        required: PrefillShape,
    ) -> None:
        self._limits = limits
        self._time = time
        self._needs, steps = _groups(samples, window, time)
        self.weights = weights[steps]
        self.step_times = step_times[steps]
        self.least_times = least_times(self._needs, time) + time.part_launch
        self.other_times = self.times(np.array(PromptSizes.of([required])).T)[:, 0]

    def exact(self) -> Sizes:
        needs = self._needs
        none = np.zeros_like(needs.tokens)
        reads = needs.private_blocks + needs.shared_reads
        gathering = PromptSizes(needs.sequences, needs.longest_chunk, none, reads, none, none)
        is_short = (needs.longest_chunk <= _MOST_GATHERING_QUERIES) & (needs.sequences > 1)
        kinds = [*exact_sizes(needs), selected(gathering, is_short)]
        return np.vstack([np.array(sizes).T for sizes in kinds])

    def usable(self, sizes: Sizes) -> Sizes:
        usable, is_small = within_limits(PromptSizes(*sizes.T), self._limits)
        return np.array(usable).T[is_small]

    def times(self, sizes: Sizes) -> np.ndarray:
        needs = self._needs
        buckets = PromptSizes(*sizes.T)
        # The longest chunk need not be the one with the longest context.
        room_for_context = self._limits.longest_sequence - needs.longest_chunk
        context = np.minimum(needs.longest_context, room_for_context)
        calls = buckets.calls(needs.sequences, needs.longest_chunk, context, self._time.block_size)
        # Chunks that lie end to end need no room for the longest one each, and share their blocks.
        shares = buckets.shared > 0
        room = buckets.shared[shares] - needs.shared_blocks[:, None]
        by_tokens = np.ceil(needs.tokens[:, None] / buckets.rows[shares])
        by_blocks = np.ceil(needs.private_blocks[:, None] / room.clip(min=1))
        holds_one = room >= (needs.private_blocks / needs.sequences)[:, None]
        end_to_end = np.where(holds_one, np.maximum(by_tokens, by_blocks), np.inf)
        calls[:, shares] = np.minimum(calls[:, shares], end_to_end)
        calls[fit_whole(needs, buckets)] = 1
        return calls * (buckets.times(self._time) + self._time.part_launch)


def _groups(samples: Sequence[Sample], window: int | None, time: StepTime) -> tuple[Needs, Ints]:
    """Return groups of chunks, and the step of each.

    A step is one group, unless it is quicker with each long chunk apart from the short ones.
    """
    groups = []
    steps = []
    for step, sample in enumerate(samples):
        is_long = sample.queries + sample.contexts - sample.common >= _LONG_CHUNK
        for chunks in [np.flatnonzero(~is_long), *np.flatnonzero(is_long)[:, None]]:
            if len(chunks):
                groups.append(sample.part(chunks))
                steps.append(step)
    apart = Needs.of(groups, time.block_size, window)
    together = Needs.of(samples, time.block_size, window)
    time_apart = np.bincount(steps, least_times(apart, time) + time.part_launch, len(samples))
    is_one = least_times(together, time) + time.part_launch <= time_apart
    is_kept = ~is_one[steps]
    needs = Needs(*np.hstack([selected(together, is_one), selected(apart, is_kept)]))
    return needs, np.append(np.flatnonzero(is_one), np.array(steps)[is_kept])
