"""What a set of buckets costs over seeded steps, beside vllm-gaudi's default buckets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets import peer
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.traffic import PromptStep, decode_steps, prompt_steps
from hpu_attn.attention.planning.batch import Batch, Chunks, Ints
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.packing import PromptBuckets
from hpu_attn.attention.planning.step_time import (
    Shape,
    blocks_of,
    decode_time,
    needed_pairs,
    prefill_time,
    time_of,
)


class Padding(NamedTuple):
    tokens: float  # padding as a share of the real amount, summed over all steps
    blocks: float
    mean_slowdown: float  # the modelled time of a padded step over that of the exact one
    worst_slowdown: float
    peer_mean_slowdown: float  # over the steps for which it has a bucket
    peer_worst_slowdown: float


def decode_padding(limits: Limits, buckets: Sequence[DecodeShape], contiguous: bool) -> Padding:
    """Measure one path's buckets, given cheapest first, on a compact cache that shares no block.

    Split steps are left out. With speculation, every sequence has all its drafts.
    """
    queries = limits.tokens_per_decode
    ours = [
        (shape.rows, shape.blocks)
        for shape in buckets
        if shape.queries == queries and not shape.shared
    ]
    # Steps and buckets are [count, 2]: rows and blocks.
    steps = np.stack(decode_steps(limits.in_rows(queries)), axis=1)
    steps = np.append(steps, [ours[0], (1, 1)], axis=0)  # So that some step fits.

    def time(sizes: Ints) -> np.ndarray:
        tokens = sizes[:, 0] * queries
        keys = sizes[:, 1] * limits.block_size
        if contiguous:
            return np.asarray(decode_time(tokens, keys, 0, queries))
        return np.asarray(decode_time(tokens, 0, keys, queries))

    real, padded = _pad(steps, np.array(ours))
    peer_sizes = peer.decode_sizes(limits.in_rows(queries), contiguous)
    peer_real, peer_padded = _pad(steps, np.array(peer_sizes))
    return _summary(
        real=real.sum(0),
        padded=padded.sum(0),
        slowdowns=time(padded) / time(real),
        peer_slowdowns=time(peer_padded) / time(peer_real),
    )


def prompt_padding(limits: Limits, buckets: Sequence[Shape]) -> Padding:
    size = limits.block_size
    packer = PromptBuckets(buckets, size)
    peer_sizes = np.array(peer.prompt_sizes(limits), np.int64).reshape(-1, 2) * (1, size)
    real = np.zeros(2)  # tokens and blocks
    padded = np.zeros(2)
    slowdowns = []
    peer_slowdowns = []
    for step in prompt_steps(limits):
        count = len(step.queries)
        lengths = step.queries + step.contexts
        batch = Batch.compact(lengths, step.queries, size)
        plans = packer.plan(batch, Chunks.of(batch, np.arange(count)), np.zeros(count, bool))
        real += (step.queries.sum(), len(batch.blocks))
        for plan in plans:
            padded += (plan.shape.tokens, blocks_of(plan.shape, size))
        pairs = needed_pairs(step.queries, step.contexts).sum()
        exact_time = prefill_time(step.queries.sum(), lengths.sum(), pairs)
        slowdowns.append(sum(time_of(plan.shape, size) for plan in plans) / exact_time)
        if peer_time := _peer_prompt_time(step, peer_sizes):
            peer_slowdowns.append(peer_time / exact_time)
    return _summary(real, padded, np.array(slowdowns), np.array(peer_slowdowns))


def _peer_prompt_time(step: PromptStep, buckets: Ints) -> float | None:
    """The peer gives each prompt a forward pass, in causal mode if it has no context.

    The result is None if some prompt has no bucket.
    """
    held, padded = _pad(np.stack([step.queries, step.contexts], axis=1), buckets)
    if len(held) < len(step.queries):
        return None
    queries, context = padded.T
    pairs = queries * np.where(context, queries + context, queries / 2)
    return float(prefill_time(queries, queries + context, pairs).sum())


def _pad(steps: Ints, buckets: Ints) -> tuple[Ints, Ints]:
    """Return the steps that some bucket holds, and the first such bucket of each."""
    holds = np.all(buckets >= steps[:, None], axis=2)
    is_held = holds.any(axis=1)
    if not is_held.any():
        return steps[:0], buckets[:0]
    return steps[is_held], buckets[holds[is_held].argmax(axis=1)]


def _summary(
    real: np.ndarray, padded: np.ndarray, slowdowns: np.ndarray, peer_slowdowns: np.ndarray
) -> Padding:
    """`real` and `padded` are each a sum of tokens and a sum of blocks."""
    tokens, blocks = padded / real - 1
    return Padding(
        tokens=float(tokens),
        blocks=float(blocks),
        mean_slowdown=float(slowdowns.mean()),
        worst_slowdown=float(slowdowns.max()),
        peer_mean_slowdown=float(peer_slowdowns.mean()) if len(peer_slowdowns) else 0.0,
        peer_worst_slowdown=float(peer_slowdowns.max(initial=0)),
    )
