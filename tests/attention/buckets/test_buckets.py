import itertools
from dataclasses import replace

import numpy as np
import pytest
from hpu_attn.attention.buckets.optimiser import choose
from hpu_attn.attention.buckets.padding import decode_padding
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.tables import read_batch
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.tools.bench.peer_buckets import decode_sizes, prompt_sizes
from tests.attention.planning.steps import limits, scheduled_step

GAUDI3 = load_profile("gaudi3")
REFERENCE = Limits(128, 8192, 8192, 4096, 128)
PRODUCTION = Limits(256, 131072, 8192, 5600, 128)
# vllm-gaudi's default decode buckets for those limits.
PEER_TOKENS = [1, 2, 4, 8, 12, 22, 40, 72, 128]
PEER_BLOCKS = {
    "contiguous": [1, 128, 256, 384, 512, 640, 768, 1024, 1408, 1792, 2304, 3072, 4096],
    "gather": [1, 128, 256, 384, 512, 640, 896, 1280, 1664, 2304, 3200, 4352, 6016, 8192],
}


def buckets_for(limits=REFERENCE, profile=GAUDI3, **flags):
    return design_buckets(limits, Settings.from_env({k: str(v) for k, v in flags.items()}), profile)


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


@given(limits(), st.sampled_from(["true", "false", "auto"]), FLAGS, st.none() | st.integers(1, 99))
def test_every_step_of_the_scheduler_has_warmed_shapes(limits, path, flags, window):
    buckets = buckets_for(limits, VLLM_CONTIGUOUS_PA=path, **flags)
    for shape in (*buckets.decode, *buckets.prompt):
        if isinstance(shape, DecodeShape):
            assert max(shape.entries, shape.shared) <= limits.num_blocks
        else:
            assert shape.context <= limits.num_blocks * limits.block_size
    forced = {"true": True, "false": False}.get(path)
    planner, other_rank = (Planner(GAUDI3, forced, buckets) for _ in range(2))
    random = np.random.default_rng(0)
    for _ in range(12):
        batch, decoding = scheduled_step(limits, random, window)
        step = planner.plan(batch, decoding)
        assert {part.shape for part in step.parts} <= {*buckets.decode, *buckets.prompt}
        tokens = np.concatenate([part.token_indices for part in step.parts])
        assert sorted(tokens[tokens >= 0]) == list(range(batch.query_lens.sum()))
        for part in step.parts:
            assert tree_map(np.shape, part.index) == tree_map(np.shape, part.shape.idle_index())
        assert forced is None or {bool(part.shape.sliced) for part in step.decode} <= {forced}
        assert [p.shape for p in other_rank.plan(batch, decoding).parts] == [
            p.shape for p in step.parts
        ]


@given(st.integers(0, 999))
def test_no_forward_pass_reads_kv_that_a_later_one_computes(seed):
    limits, random = Limits(16, 700, 600, 300, 16), np.random.default_rng(seed)
    # The first request computes a prefix, parts of which the others find in the cache.
    prefix, free = list(range(20)), iter(range(20, 300))
    tables, lengths, queries = [prefix], [320], [int(random.integers(100, 321))]
    for _ in range(6):
        shared, own = random.integers(0, 21), int(random.choice([1, 2, 40]))
        tables.append(prefix[:shared] + [next(free) for _ in range(3)])
        lengths.append(16 * shared + own)
        queries.append(own)
    batch = read_batch(tables, lengths, queries, 300, 16)
    step = Planner(GAUDI3, None, buckets_for(limits)).plan(batch, batch.query_lens == 1)
    positions, slots = batch.positions_and_slots()
    owners, unwritten = np.arange(7).repeat(queries), set(slots)
    for part in step.parts:
        tokens = part.token_indices[part.token_indices >= 0]
        unwritten -= set(slots[tokens])
        for token in tokens:
            assert unwritten.isdisjoint(batch.slots(owners[token], np.arange(positions[token])))


@pytest.mark.parametrize("contiguous", [True, False])
def test_a_full_cache_takes_one_pass(contiguous):
    planner = Planner(GAUDI3, contiguous, buckets_for())
    tables = np.random.default_rng(0).permutation(4096).reshape(128, 32)
    assert len(planner.plan(read_batch(tables, [4096] * 128, None, 4096, 128)).parts) == 1


@pytest.mark.parametrize("limits", [REFERENCE, PRODUCTION])
def test_the_default_budgets_are_met_and_shared_blocks_add_at_most_a_quarter(limits):
    buckets = buckets_for(limits)
    for shapes, budget in ((buckets.decode, 80), (buckets.prompt, 50)):
        assert sum(not getattr(shape, "shared", 0) for shape in shapes) == budget
        assert budget < len(shapes) <= 1.25 * budget


def test_no_graph_goes_to_a_path_that_the_profile_never_picks():
    profile = replace(load_profile("gaudi2"), gathered_block_cost=0.94)
    buckets = buckets_for(profile=profile)
    assert {shape.path for shape in buckets.decode} == {"gather"}
    assert len(buckets.decode) == 100
    assert Planner(profile, None, buckets).plan(compact([4096] * 8)).path == "gather"


@pytest.mark.parametrize("context", [1000, 8400, 19000, 120000])
def test_a_gaudi_2_slices_for_one_stream_as_its_owners_measured(context):
    gaudi2 = load_profile("gaudi2")
    planner = Planner(gaudi2, None, buckets_for(profile=gaudi2))
    assert planner.plan(compact([context])).path == "contiguous"


@pytest.mark.parametrize("flag", ["true", "false", "auto"])
def test_a_lone_request_is_padded_little(flag):
    forced = {"true": True, "false": False}.get(flag)
    planner = Planner(GAUDI3, forced, buckets_for(PRODUCTION, VLLM_CONTIGUOUS_PA=flag))
    [part] = planner.plan(compact([200], first_block=1)).parts
    assert part.shape.tokens <= 4
    assert part.shape.blocks <= 32


@pytest.mark.parametrize("flag", ["true", "auto"])
@given(lengths=st.lists(st.integers(1, 4096), min_size=1, max_size=128))
def test_a_compact_step_without_sharing_gathers_nothing(flag, lengths):
    buckets = buckets_for(VLLM_CONTIGUOUS_PA=flag)
    [part] = Planner(GAUDI3, flag == "true" or None, buckets).plan(compact(lengths)).parts
    assert part.shape.gathered == 0


def test_the_peers_buckets_are_those_of_its_source():
    assert sorted({tokens for tokens, _ in decode_sizes(REFERENCE, True)}) == PEER_TOKENS
    for path, blocks in PEER_BLOCKS.items():
        assert [b for t, b in decode_sizes(REFERENCE, path != "gather") if t == 128][
            -12:
        ] == blocks[-12:]
    limits = Limits(256, 32768, 2048, 8192, 128)
    counts = decode_sizes(limits, True), decode_sizes(limits, False), prompt_sizes(limits)
    assert list(map(len, counts)) == [130, 93, 90]


@pytest.mark.parametrize("limits", [Limits(32, 4096, 2048, 1024, 128), REFERENCE, PRODUCTION])
@pytest.mark.parametrize("contiguous", [True, False])
def test_padding_slows_modelled_decodes_less_than_the_peers_does(limits, contiguous):
    unshared = [shape for shape in buckets_for(limits).decode if not shape.shared]
    shapes = [shape for shape in unshared if not (shape.gathered if contiguous else shape.sliced)]
    padding = decode_padding(limits, shapes, contiguous)
    assert 1 < padding.mean_slowdown < padding.peer_mean_slowdown
    assert padding.worst_slowdown < padding.peer_worst_slowdown


@settings(max_examples=25)
@given(limits(), st.integers(2, 50), st.integers(1, 50))
def test_a_budget_is_kept(limits, decode, prompt):
    buckets = buckets_for(limits, HPU_ATTN_DECODE_GRAPHS=decode, HPU_ATTN_PROMPT_GRAPHS=prompt)
    assert 0 < len(buckets.decode) <= decode
    assert 0 < len(buckets.prompt) <= prompt


@given(st.integers(0, 999), st.integers(1, 4))
def test_no_single_exchange_improves_the_optimisers_choice(seed, budget):
    losses = np.random.default_rng(seed).random((30, 9))

    def total(columns):
        return losses[:, list(columns)].min(1).sum()

    chosen = choose(losses, budget)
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
    assert set(buckets.prompt) == {PrefillShape(*size) for size in prompts}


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
