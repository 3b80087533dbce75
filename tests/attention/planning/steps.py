"""Random limits, and the steps that a scheduler may send within them."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

from hpu_attn.attention.buckets.fitting import fit, variations
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.attention.planning.tables import read_batch
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B

GAUDI3 = load_profile("gaudi3")


def llama_time(block_size=128, profile=GAUDI3):
    return StepTime(CardTime(profile, LLAMA_3_8B), block_size)


@contextmanager
def few_samples():
    """Makes a fit to given traffic quick."""
    with (
        patch.object(fit, "_LOADS_BESIDE_GIVEN", 20),
        patch.object(variations, "_NEARBY_STEPS", 20),
    ):
        yield


@st.composite
def limits(draw):
    drafts = draw(st.sampled_from([0, 0, 3]))
    return Limits(
        max_num_seqs=draw(st.integers(1, 40)),
        max_model_len=draw(st.integers(1, 700)),
        max_num_batched_tokens=draw(st.integers(1, 600)),
        num_blocks=draw(st.integers(1, 300)),
        block_size=draw(st.sampled_from([1, 3, 16, 128, 512])),
        tokens_per_decode=1 + drafts,
        shared_blocks=draw(st.booleans()),
    )


def scheduled_step(limits, random, window):
    """A step within the limits, often at them: (batch, which of its sequences decode)."""

    def upto(most):
        return int(random.choice([1, most, random.integers(1, most + 1)]))

    size, free = limits.block_size, random.permutation(limits.num_blocks).tolist()
    tables, lengths, queries, budget = [], [], [], limits.max_num_batched_tokens
    decode_share = random.choice([0, 0.7, 1])
    for _ in range(upto(limits.max_num_seqs)):
        shared = tables[0][: upto(len(tables[0])) - 1] if tables and limits.shared_blocks else []
        if not free or not budget:
            break
        length = max(upto(min(limits.max_model_len, (len(shared) + len(free)) * size)), 1)
        shared = shared[: (length - 1) // size]
        most = limits.tokens_per_decode if random.random() < decode_share else length
        queries.append(upto(min(most, length, budget)))
        tables.append(shared + [free.pop() for _ in range(math.ceil(length / size) - len(shared))])
        lengths.append(length)
        budget -= queries[-1]
    batch = read_batch(tables, lengths, queries, limits.num_blocks, size, window)
    return batch, batch.query_lens <= limits.tokens_per_decode


def assert_every_step_is_one_warmed_pass(buckets, limits, forced, window):
    planner = Planner(llama_time(limits.block_size), forced, buckets)
    other_rank = Planner(llama_time(limits.block_size), forced, buckets)
    for shape in (*buckets.decode, *buckets.parts):
        assert max(getattr(shape, "entries", 0), getattr(shape, "shared", 0)) <= limits.num_blocks
        assert getattr(shape, "context", 0) <= limits.num_blocks * limits.block_size
    random = np.random.default_rng(0)
    for _ in range(12):
        batch, decoding = scheduled_step(limits, random, window)
        step = planner.plan(batch, decoding)
        shapes = [part.shape for part in step.parts]
        if step.bucket.is_cut:
            assert step.bucket in buckets.cut
            assert set(shapes) <= set(buckets.parts)
        else:
            assert step.bucket in buckets.mixed or step.bucket.decode in buckets.decode
            assert len(set(shapes)) == len(shapes)
            assert set(shapes) <= set(step.bucket.parts)
        assert step.bucket.tokens >= batch.query_lens.sum()
        tokens = np.concatenate([part.token_indices for part in step.parts])
        assert sorted(tokens[tokens >= 0]) == list(range(batch.query_lens.sum()))
        for part in step.parts:
            assert tree_map(np.shape, part.index) == tree_map(np.shape, part.shape.idle_index())
        assert forced is None or {bool(part.shape.sliced) for part in step.decode} <= {forced}
        assert other_rank.plan(batch, decoding).bucket == step.bucket
