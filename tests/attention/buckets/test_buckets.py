import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_attn.attention.buckets.covering import bounding_sizes
from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.fitting.default_traffic import default_traffic
from hpu_attn.attention.buckets.fitting.optimiser import choose
from hpu_attn.attention.buckets.fitting.samples import Sample
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import PassShape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.attention.planning.tables import read_batch
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B
from tests.attention.planning.steps import (
    GAUDI3,
    assert_every_step_is_one_warmed_pass,
    limits,
    llama_time,
)

REFERENCE = Limits(128, 8192, 8192, 4096, 128)
PRODUCTION = Limits(256, 131072, 8192, 5600, 128)
FORCED = {"true": True, "false": False, "auto": None}


def buckets_for(limits=REFERENCE, profile=GAUDI3, **flags):
    settings = Settings.from_env({name: str(value) for name, value in flags.items()})
    return design_buckets(limits, settings, llama_time(limits.block_size, profile))


def planner_for(limits=REFERENCE, profile=GAUDI3, path="auto"):
    buckets = buckets_for(limits, profile, VLLM_CONTIGUOUS_PA=path)
    return Planner(llama_time(limits.block_size, profile), FORCED[path], buckets)


def sizes(shapes):
    return sorted({(shape.tokens, shape.blocks) for shape in shapes})


def compact(lengths, queries=None, first_block=0):
    counts = -(-np.array(lengths) // 128)
    tables = np.split(first_block + np.arange(counts.sum()), counts.cumsum()[:-1])
    return read_batch(tables, lengths, queries, 10**4, 128)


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


@settings(max_examples=40)
@given(limits(), st.sampled_from(list(FORCED)), FLAGS, st.none() | st.integers(1, 99))
def test_every_step_of_the_scheduler_is_one_warmed_pass(limits, path, flags, window):
    buckets = buckets_for(limits, VLLM_CONTIGUOUS_PA=path, **flags)
    assert_every_step_is_one_warmed_pass(buckets, limits, FORCED[path], window)


@pytest.mark.parametrize("path", ["true", "false"])
def test_a_full_cache_takes_one_whole_graph(path):
    tables = np.random.default_rng(0).permutation(4096).reshape(128, 32)
    step = planner_for(path=path).plan(read_batch(tables, [4096] * 128, None, 4096, 128))
    assert step.bucket == PassShape.of(step.parts[0].shape)


@pytest.mark.parametrize("limits", [REFERENCE, PRODUCTION])
def test_there_are_at_most_162_graphs(limits):
    assert 150 <= buckets_for(limits).num_graphs <= 162


def test_without_prefix_caching_there_are_at_most_130_graphs_and_no_decode_shares():
    buckets = buckets_for(replace(REFERENCE, shared_blocks=False))
    assert buckets.num_graphs <= 130
    assert not any(shape.shared for shape in (*buckets.decode, *buckets.decode_parts))


@given(st.integers(1, 2**15), st.sampled_from([1, 64, 128, 256, 512]))
def test_the_sizes_of_passes_pad_by_at_most_35_percent(most, tile):
    ladder = np.array(bounding_sizes(replace(REFERENCE, max_num_batched_tokens=most), tile))
    assert ladder[-1] == most
    tokens = np.arange(256, most + 1)
    assert (ladder[ladder.searchsorted(tokens)] <= 1.35 * tokens).all()


@pytest.mark.parametrize(
    "limits",
    [
        PRODUCTION,
        replace(PRODUCTION, max_num_batched_tokens=2048, tokens_per_decode=4),
        replace(PRODUCTION, max_num_batched_tokens=2048, max_num_seqs=1024),
    ],
    ids=["long steps", "drafts", "many sequences"],
)
def test_steps_of_256_tokens_or_more_are_padded_by_15_percent_and_at_most_35(limits):
    planner = planner_for(limits)
    traffic = default_traffic(limits, 300, seed=7)  # not the steps that the buckets were fitted to
    paddings = []
    for decode, prompt in zip(traffic.decode, traffic.prompt, strict=True):
        for chunks in (Sample.empty(), prompt):
            sample = decode.followed_by(chunks).within(limits, None, decodes=False)
            tokens = sample.queries.sum()
            if tokens >= 256:
                is_decode = np.arange(len(sample.queries)) < len(decode.queries)
                step = planner.plan(sample.batch(limits, None, holes=0.05), is_decode)
                paddings.append(step.bucket.tokens / tokens - 1)
    assert len(paddings) > 150
    assert np.mean(paddings) <= 0.15
    assert max(paddings) <= 0.35


@pytest.mark.parametrize("sequences", [1, 3, 16, 17, 100, 129, 256, 257, 300, 700, 1024])
@pytest.mark.parametrize("context", [100, 600])
def test_a_plain_decode_has_a_whole_graph(sequences, context):
    limits = replace(PRODUCTION, max_num_batched_tokens=2048, max_num_seqs=1024)
    step = planner_for(limits).plan(compact([context] * sequences))
    assert step.bucket == PassShape.of(step.parts[0].shape)


@pytest.mark.parametrize("sequences", [1, 2, 5, 16, 33, 63])
def test_a_batch_is_not_padded_to_many_times_its_rows(sequences):
    planner = planner_for(PRODUCTION)
    for context in (100, 1000, 8192, 32768, 131072):
        if sequences * context <= 5600 * 128:
            assert planner.plan(compact([context] * sequences)).bucket.tokens <= 4 * sequences


def on_one_prefix(sequences, prefix_blocks, suffix_blocks):
    suffixes = prefix_blocks + np.arange(sequences * suffix_blocks).reshape(sequences, -1)
    tables = [[*range(prefix_blocks), *suffix] for suffix in suffixes.tolist()]
    lengths = [(prefix_blocks + suffix_blocks) * 128 - 5] * sequences
    return read_batch(tables, lengths, None, 5600, 128)


@pytest.mark.parametrize("path", ["true", "auto"])
@pytest.mark.parametrize(
    ("sequences", "prefix", "suffix"),
    [
        (8, 129, 20),  # eight requests of 19,000 tokens, which share 16,512
        (8, 1000, 24),
        (16, 256, 256),
        (32, 512, 1),
        (64, 64, 64),
        (64, 900, 40),
        (256, 1020, 4),
    ],
)
def test_a_prefix_of_any_length_is_read_once_whatever_follows_it(path, sequences, prefix, suffix):
    step = planner_for(PRODUCTION, path=path).plan(on_one_prefix(sequences, prefix, suffix))
    [part] = step.parts
    assert part.blocks_shared == prefix
    assert step.bucket == PassShape.of(part.shape)
    assert part.shape.rows <= 4 * sequences
    assert part.shape.blocks < part.blocks_in_use


def test_the_buckets_follow_the_model_and_the_card():
    small = replace(LLAMA_3_8B, linears=replace(LLAMA_3_8B.linears, parameters=10**9))
    of_small = design_buckets(REFERENCE, Settings(), StepTime(CardTime(GAUDI3, small), 128))
    assert of_small.mixed != buckets_for().mixed
    assert buckets_for(profile=load_profile("gaudi2")).mixed != buckets_for().mixed


def test_no_graph_goes_to_a_path_that_the_profile_never_picks():
    profile = replace(load_profile("gaudi2"), gathered_block_cost=0.94)
    buckets = buckets_for(profile=profile)
    in_mixed = [shape.decode for shape in buckets.mixed if shape.decode]
    shapes = (*buckets.decode, *buckets.decode_parts, *in_mixed)
    assert {shape.path for shape in shapes} == {"gather"}
    assert planner_for(profile=profile).plan(compact([4096] * 8)).path == "gather"


@pytest.mark.parametrize("context", [1000, 8400, 19000, 120000])
def test_a_gaudi_2_slices_for_one_stream_as_its_owners_measured(context):
    planner = planner_for(PRODUCTION, load_profile("gaudi2"))
    assert planner.plan(compact([context])).path == "contiguous"


@pytest.mark.parametrize("path", list(FORCED))
def test_a_lone_request_is_padded_little(path):
    [part] = planner_for(PRODUCTION, path=path).plan(compact([200], first_block=1)).parts
    assert part.shape.tokens <= 4
    assert part.shape.blocks <= 32


@given(lengths=st.lists(st.integers(1, 4096), min_size=1, max_size=128))
def test_a_step_without_sharing_neither_gathers_nor_shares_on_the_contiguous_path(lengths):
    [part] = planner_for(path="true").plan(compact(lengths)).parts
    assert part.shape.gathered == part.shape.shared == 0


@settings(max_examples=15)
@given(limits(), st.integers(2, 50), st.integers(3, 50))
def test_a_budget_is_kept(limits, decode, prompt):
    buckets = buckets_for(limits, HPU_ATTN_DECODE_GRAPHS=decode, HPU_ATTN_PROMPT_GRAPHS=prompt)
    assert 0 < buckets.decode_graphs <= decode
    assert 0 < buckets.prompt_graphs <= prompt


def test_the_least_budget_gives_the_three_graphs_that_cover_all_other_steps():
    buckets = buckets_for(HPU_ATTN_PROMPT_GRAPHS=1)
    assert [len(buckets.cut), len(buckets.decode_parts), len(buckets.prompt_parts)] == [1, 1, 1]
    assert not buckets.mixed


@given(st.integers(0, 999), st.integers(1, 4))
def test_no_single_exchange_improves_the_optimisers_choice(seed, budget):
    losses = np.random.default_rng(seed).random((30, 9))

    def total(columns):
        return losses[:, list(columns)].min(1).sum()

    chosen = choose(losses, np.ones(30), budget)
    assert len(set(chosen)) == budget
    for others in itertools.combinations(range(9), budget):
        assert len(set(others) - set(chosen)) > 1 or total(chosen) <= total(others) + 1e-4


def test_a_minimum_above_the_cache_still_starts():
    buckets = buckets_for(Limits(8, 8192, 512, 100, 128), VLLM_DECODE_BLOCK_BUCKET_MIN=128)
    assert max(blocks for _, blocks in sizes(buckets.decode)) == 100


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
    sliced = [shape for shape in buckets.decode if not shape.gathered]
    assert sizes(sliced) == list(
        itertools.product([2, 4, 8, 16, 32, 48, 64], [1024, 2048, 3072, 4096])
    )


@given(st.integers(5, 50), st.integers(40, 900), st.integers(1, 200))
def test_a_limit_on_padding_is_kept(percent, most, step):
    flags = {"MIN": 1, "STEP": step, "PAD_PERCENT": percent, "PAD_MAX": most}
    flags = {f"VLLM_DECODE_BLOCK_BUCKET_{part}": value for part, value in flags.items()}
    buckets = buckets_for(VLLM_CONTIGUOUS_PA=False, VLLM_DECODE_BS_BUCKET_MIN=128, **flags)
    rungs, needed = np.array([blocks for _, blocks in sizes(buckets.decode)]), np.arange(1, 4097)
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
    assert sizes(buckets.decode) == [(4, 64), (4, 128), (8, 256), (16, 256)]
    # The last is added, for the longest sequence.
    prompts = [(1, 256, 0), (1, 256, 384), (2, 256, 0), (2, 256, 384), (1, 256, 8191)]
    assert set(buckets.prompt_parts) == {PrefillShape(*size) for size in prompts}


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
