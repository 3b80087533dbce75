import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn.planning.batch import read_batch
from hpu_attn.planning.buckets.design import design_buckets
from hpu_attn.planning.buckets.limits import Limits
from hpu_attn.planning.buckets.optimiser import least_padding
from hpu_attn.planning.buckets.padding import uniform_steps
from hpu_attn.planning.planner import Planner
from hpu_attn.profiles import load_profile
from hpu_attn.settings import Settings

GAUDI3 = load_profile("gaudi3")
REFERENCE = Limits(128, 8192, 8192, 4096, 128)
# vllm-gaudi's default decode buckets for those limits.
PEER_TOKENS = np.array([1, 2, 4, 8, 12, 22, 40, 72, 128])
PEER_BLOCKS = {
    "contiguous": [1, 128, 256, 384, 512, 640, 768, 1024, 1408, 1792, 2304, 3072, 4096],
    "gather": [1, 128, 256, 384, 512, 640, 896, 1280, 1664, 2304, 3200, 4352, 6016, 8192],
}


def buckets_for(limits=REFERENCE, **flags):
    return design_buckets(limits, Settings.from_env({k: str(v) for k, v in flags.items()}), GAUDI3)


def sizes(buckets, prompt=False):
    return sorted({(shape.tokens, shape.blocks) for shape in buckets if shape.prompt == prompt})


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
        shared_blocks=bool(drafts) or draw(st.booleans()),
    )


def scheduled_step(limits, random):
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
    batch = read_batch(tables, lengths, queries, limits.num_blocks, size)
    return batch, batch.query_lens <= limits.tokens_per_decode


FLAGS = st.sampled_from(
    [
        {},
        {"HPU_ATTN_DECODE_GRAPHS": 2, "HPU_ATTN_PROMPT_GRAPHS": 1},
        {"VLLM_BUCKETING_STRATEGY": "exp"},
        {"VLLM_BUCKETING_STRATEGY": "pad"},
        {
            "VLLM_DECODE_BLOCK_BUCKET_MAX": 2,
            "VLLM_DECODE_BS_BUCKET_MAX": 3,
            "VLLM_PROMPT_CTX_BUCKET_MAX": 0,
        },
    ]
)


@given(limits(), st.sampled_from(["true", "false", "auto"]), FLAGS, st.none() | st.integers(1, 99))
def test_every_step_of_the_scheduler_has_warmed_shapes(limits, path, flags, window):
    buckets = buckets_for(limits, VLLM_CONTIGUOUS_PA=path, **flags)
    assert max(shape.blocks for shape in buckets) <= limits.num_blocks
    forced = {"true": True, "false": False}.get(path)
    planner, other_rank = (Planner(GAUDI3, forced, window, buckets) for _ in range(2))
    random = np.random.default_rng(0)
    for _ in range(12):
        batch, decoding = scheduled_step(limits, random)
        step = planner.plan(batch, decoding)
        assert {part.shape for part in step.parts} <= set(buckets)
        places = np.concatenate([part.places for part in step.parts])
        assert sorted(places) == list(range(batch.query_lens.sum()))
        assert all(len(part.index) == part.shape.index_size for part in step.parts)
        assert forced is None or {bool(p.shape.span) for p in step.parts if not p.shape.prompt} <= {
            forced
        }
        assert [p.shape for p in other_rank.plan(batch, decoding).parts] == [
            p.shape for p in step.parts
        ]


@pytest.mark.parametrize("contiguous", [True, False])
def test_a_full_cache_and_a_longest_prompt_each_take_one_pass(contiguous):
    planner = Planner(GAUDI3, contiguous, None, buckets_for())
    tables = np.random.default_rng(0).permutation(4096).reshape(128, 32)
    assert len(planner.plan(read_batch(tables, [4096] * 128, None, 4096, 128)).parts) == 1
    assert len(planner.plan(read_batch([range(64)], [8192], [8192], 4096, 128)).parts) == 1


def test_the_reference_limits_need_few_graphs():
    buckets = buckets_for()
    assert sum(not shape.prompt for shape in buckets) <= 80
    assert sum(shape.prompt for shape in buckets) <= 50


@pytest.mark.parametrize("path", ["gather", "contiguous"])
def test_each_path_pads_no_more_than_the_peer(path):
    tokens, blocks = uniform_steps(REFERENCE, prompt=False)
    shapes = [shape for shape in buckets_for() if not shape.prompt and shape.path == path]
    ours = np.array(
        [
            next((s.tokens, s.blocks) for s in shapes if s.tokens >= t and s.blocks >= b)
            for t, b in zip(tokens, blocks, strict=True)
        ]
    )
    peer_tokens = PEER_TOKENS[np.searchsorted(PEER_TOKENS, tokens)]
    peer_blocks = np.array(PEER_BLOCKS[path])[np.searchsorted(PEER_BLOCKS[path], blocks)]
    if path == "gather":
        peer_blocks = np.minimum(peer_blocks, peer_tokens * 64)
    assert ours[:, 0].mean() <= peer_tokens.mean()
    assert ours[:, 1].mean() <= peer_blocks.mean()
    assert ours.prod(1).mean() <= (peer_tokens * peer_blocks).mean()


@given(limits(), st.integers(2, 50), st.integers(1, 50))
def test_a_budget_is_kept(limits, decode, prompt):
    buckets = buckets_for(limits, HPU_ATTN_DECODE_GRAPHS=decode, HPU_ATTN_PROMPT_GRAPHS=prompt)
    assert 0 < sum(not shape.prompt for shape in buckets) <= decode
    assert 0 < sum(shape.prompt for shape in buckets) <= prompt


@given(st.integers(0, 999), st.integers(1, 4))
def test_the_optimiser_matches_exhaustive_search(seed, budget):
    tokens, blocks = np.array([1, 3, 8]), np.array([2, 5, 6, 11])
    likelihood = np.random.default_rng(seed).random((3, 4))

    def cost(chosen):  # Tokens round up first, then blocks.
        total = 0
        for (i, t), (j, b) in itertools.product(enumerate(tokens), enumerate(blocks)):
            band = min((x for x, _ in chosen if x >= t), default=None)
            rung = min((y for x, y in chosen if x == band and y >= b), default=math.inf)
            total += likelihood[i, j] * ((band or 0) + rung) / (t + b)
        return total

    best = min(map(cost, itertools.combinations(itertools.product(tokens, blocks), budget)))
    assert cost(least_padding(tokens, blocks, likelihood, np.add, budget)) == pytest.approx(best)


def test_a_minimum_above_the_cache_still_starts():
    buckets = buckets_for(Limits(8, 8192, 512, 100, 128), VLLM_DECODE_BLOCK_BUCKET_MIN=128)
    assert max(blocks for _, blocks in sizes(buckets)) == 100


def test_linear_ranges_ramp_up_and_then_step():
    buckets = buckets_for(
        VLLM_CONTIGUOUS_PA=True,
        VLLM_EXPONENTIAL_BUCKETING=False,
        VLLM_DECODE_BS_BUCKET_MIN=2,
        VLLM_DECODE_BS_BUCKET_STEP=16,
        VLLM_DECODE_BS_BUCKET_MAX=64,
        VLLM_DECODE_BLOCK_BUCKET_MIN=1024,
        VLLM_DECODE_BLOCK_BUCKET_STEP=1024,
    )
    sliced = [shape for shape in buckets if shape.span > shape.gathered]
    assert sizes(sliced) == list(
        itertools.product([2, 4, 8, 16, 32, 48, 64], [1024, 2048, 3072, 4096])
    )


@given(st.integers(5, 50), st.integers(40, 900), st.integers(1, 200))
def test_a_limit_on_padding_is_kept(percent, most, step):
    flags = {"MIN": 1, "STEP": step, "PAD_PERCENT": percent, "PAD_MAX": most}
    flags = {f"VLLM_DECODE_BLOCK_BUCKET_{part}": value for part, value in flags.items()}
    buckets = buckets_for(VLLM_CONTIGUOUS_PA=False, VLLM_DECODE_BS_BUCKET_MIN=128, **flags)
    rungs, needed = np.array([blocks for _, blocks in sizes(buckets)]), np.arange(1, 4097)
    padded = rungs[np.searchsorted(rungs, needed)]
    assert (padded - needed <= np.minimum(most, padded * percent / 100)).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"VLLM_DECODE_BS_BUCKET_MIN": 9, "VLLM_DECODE_BS_BUCKET_MAX": 8},
            "MIN=9 is above .*MAX=8",
        ),
        ({"VLLM_DECODE_BLOCK_BUCKET_STEP": 1}, "more than 4096 buckets"),
        ({"VLLM_BUCKETING_STRATEGY": "lin", "HPU_ATTN_DECODE_GRAPHS": 9}, "GRAPHS=9 is too few"),
        ({"HPU_ATTN_DECODE_GRAPHS": 1}, "the decode paths need 2"),
        ({"VLLM_BUCKETING_FROM_FILE": "absent.txt"}, "'absent.txt' cannot be read"),
    ],
)
def test_flags_that_cannot_be_met_are_named(flags, message):
    with pytest.raises(ValueError, match=message):
        buckets_for(**flags)


FILE = """# decode
(4, 1, [64, 128])
(range(8, 17, 8), 1, 256)  # two batches

([1, 2], 256, [0, 3])
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_bucket_file_is_expanded_and_completed(tmp_path, encoding, newline):
    (tmp_path / "b.txt").write_bytes(FILE.replace("\n", newline).encode(encoding))
    buckets = buckets_for(VLLM_BUCKETING_FROM_FILE=tmp_path / "b.txt", VLLM_CONTIGUOUS_PA=False)
    assert sizes(buckets) == [(4, 64), (4, 128), (8, 256), (16, 256)]
    # The last is added, for the longest sequence.
    assert sizes(buckets, prompt=True) == [(256, 2), (256, 5), (512, 4), (512, 10), (512, 64)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("(1, 2)", "not \\(batch, query, blocks\\)"),
        ("(1, 1, 2.5)", "2.5 is not a whole number"),
        ("(0, 1, 1)", "batch is 0, below 1"),
        ("(1, 1, [])", "blocks is empty"),
        ("(1, 1, range(1, 9, 0))", "range"),
        ("(1, 1, len([1]))", "cannot use"),
        ("(1, 1", "cannot use"),
        ("(range(1, 99999), 1, range(99999))", "more than 4096 buckets"),
        (f"(1, 1, range({10**30}))", "more than 4096 buckets"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, message):
    (tmp_path / "b.txt").write_text(FILE + line)
    with pytest.raises(ValueError, match=f"b.txt, line 6: .*{message}"):
        buckets_for(VLLM_BUCKETING_FROM_FILE=tmp_path / "b.txt")
