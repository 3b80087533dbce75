"""The time of steps in one whole graph each, with no padding, no holes and no block moves."""

from collections.abc import Sequence

import numpy as np

from hpu_attn.attention.planning.batch import Batch, ceil_div, ranges
from hpu_attn.attention.planning.step_time import GroupTime, StepTime, needed_pairs
from hpu_attn.tools.bench.traffic.prices import without_copies
from hpu_attn.vllm_plugin.probes.closed_loop import LoopStep


def ideal_times(steps: Sequence[LoopStep], time: StepTime) -> list[float]:
    dense_time = without_copies(time)
    times = []
    for step in steps:
        seconds = time.card.outside_attention(step.batch.query_lens.sum())
        seconds += _attention(step.batch, time.widest, dense_time)
        if step.is_sampled.any():
            seconds += time.card.lm_head(step.is_sampled.sum())
        times.append(float(seconds))
    return times


def _attention(batch: Batch, decode_time: GroupTime, dense_time: GroupTime) -> float:
    """Each distinct block is read once, and each query meets only the keys that it sees.

    A block that one decode alone reads is an entry. All others are read by dense attention.
    """
    block_size = batch.block_size
    counts = ceil_div(batch.seq_lens, block_size)
    is_decode = batch.query_lens == 1
    # These arrays have a number for each block of each sequence.
    readers = np.bincount(batch.blocks)[batch.blocks]
    is_entry = is_decode.repeat(counts) & (readers == 1)
    first_positions = ranges(np.zeros_like(counts), counts, block_size)
    keys = np.minimum(batch.seq_lens.repeat(counts) - first_positions, block_size)

    dense_keys = (keys / readers)[~is_entry].sum()
    dense_pairs = needed_pairs(batch.query_lens, batch.context_lens).sum() - keys[is_entry].sum()
    dense = dense_time.dense(batch.query_lens[~is_decode].sum(), dense_keys, dense_pairs)
    return float(np.count_nonzero(is_entry) * decode_time.sliced_block + dense)
