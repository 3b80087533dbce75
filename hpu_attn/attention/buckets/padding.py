"""What a set of buckets costs over seeded steps, beside vllm-gaudi's default buckets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets import peer
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.traffic import decode_steps, prompt_steps
from hpu_attn.attention.planning import step_time
from hpu_attn.attention.planning.batch import Batch, Chunks, Ints
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.packing import PromptBuckets
from hpu_attn.attention.planning.step_time import (
    Shape,
    blocks_of,
    decode_time,
    needed_pairs,
    prefill_time,
)


class Padding(NamedTuple):
    tokens: float  # padding as a share of the real amount, summed over all steps
    blocks: float
    mean_slowdown: float  # the modelled time of a padded step over that of the exact one
    worst_slowdown: float
    peer_mean_slowdown: float  # over the steps for which it has a bucket
    peer_worst_slowdown: float


def decode_padding(limits: Limits, buckets: Sequence[DecodeShape], contiguous: bool) -> Padding:
    """For one path's buckets, cheapest first, on a compact cache that shares no block.

    Split steps are left out. With speculation, every sequence has all its drafts.
    """
    queries = limits.tokens_per_decode
    steps = np.stack(decode_steps(limits.in_rows(queries)), 1)
    ours = [(x.rows, x.blocks) for x in buckets if x.queries == queries and not x.shared]
    steps = np.append(steps, [ours[0], (1, 1)], 0)  # So that some step fits.

    def padded(sizes: list[tuple[int, int]]) -> tuple[Ints, Ints, np.ndarray]:
        holds = np.all(np.array(sizes) >= steps[:, None], axis=2)
        real, bucket = steps[holds.any(1)], np.array(sizes)[holds.argmax(1)][holds.any(1)]
        return real, bucket, time(bucket) / time(real)

    def time(sizes: Ints) -> np.ndarray:
        keys = sizes[:, 1] * limits.block_size
        sliced, gathered = keys * contiguous, keys * (not contiguous)
        return np.asarray(decode_time(sizes[:, 0] * queries, sliced, gathered, queries))

    real, bucket, slowdown = padded(ours)
    _, _, peers = padded(peer.decode_sizes(limits.in_rows(queries), contiguous))
    return _summary(bucket.sum(0) / real.sum(0) - 1, slowdown, peers)


def prompt_padding(limits: Limits, buckets: Sequence[Shape]) -> Padding:
    size, packer = limits.block_size, PromptBuckets(buckets, limits.block_size)
    peer_sizes = np.array(peer.prompt_sizes(limits), np.int64).reshape(-1, 2) * (1, size)
    real, padded, slowdown, peers = np.zeros(2), np.zeros(2), [], []
    for queries, contexts in prompt_steps(limits):
        lengths = queries + contexts
        batch, count = Batch.compact(lengths, queries, size), len(queries)
        plans = packer.plan(batch, Chunks.of(batch, np.arange(count)), np.zeros(count, bool))
        shapes = [plan.shape for plan in plans]
        exact = prefill_time(queries.sum(), lengths.sum(), needed_pairs(queries, contexts).sum())
        real += queries.sum(), len(batch.blocks)
        padded += np.sum([(shape.tokens, blocks_of(shape, size)) for shape in shapes], 0)
        slowdown.append(sum(step_time.time_of(shape, size) for shape in shapes) / exact)
        # The peer gives each prompt a forward pass, in causal mode if it has no context.
        holds = np.all(peer_sizes >= np.stack([queries, contexts], 1)[:, None], axis=2)
        if holds.any(1).all():
            q, c = peer_sizes[holds.argmax(1)].T
            peers.append(prefill_time(q, q + c, q * np.where(c, q + c, q / 2)).sum() / exact)
    return _summary(padded / real - 1, np.array(slowdown), np.array(peers))


def _summary(shares: np.ndarray, ours: np.ndarray, peers: np.ndarray) -> Padding:
    theirs = (peers.mean(), peers.max()) if len(peers) else (0, 0)
    return Padding(*map(float, (*shares, ours.mean(), ours.max(), *theirs)))
