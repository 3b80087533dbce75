"""Blocks that are read once for many queries: shared prefixes, and a sequence's drafts."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_attn import KVCache, PagedAttention
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.kernels.arithmetic import CpuArithmetic
from hpu_attn.attention.planning.step_time import GroupTime
from tests.scenes import Scene, forking_scenes

SHARED = "shared blocks are read once"


@pytest.fixture
def _sharing_is_free(monkeypatch):
    """So that small scenes take it wherever two rows have a common block."""
    monkeypatch.setattr(GroupTime, "shared_block", lambda self, tokens: 0 * tokens)
    monkeypatch.setattr(GroupTime, "merging", lambda self, tokens: 0 * tokens)


always_shared = pytest.mark.usefixtures("_sharing_is_free")


def two_prefixes(query_lens=None, **options):
    """Twelve sequences after each of two prefixes of six blocks, and one that stands alone."""
    forks = {i: (i % 2, 6) for i in range(2, 24)}
    return Scene([25 + i % 7 for i in range(25)], query_lens, forks=forks, **options)


def plan_of(scene, attention):
    return attention.plan(scene.tables, scene.seq_lens, scene.query_lens)


@always_shared
@given(scene=forking_scenes(), elements=st.sampled_from([3000, 2**20]))
def test_any_forest_of_prefixes_matches_the_oracle(
    kernel, path, device, monkeypatch, scene, elements
):
    monkeypatch.setattr(CpuArithmetic, "tile_elements", elements)
    scene.check(scene.output(kernel, device, stale=(math.nan, math.nan)))


@settings(max_examples=25)
@given(scene=forking_scenes([torch.float32]))
@always_shared
def test_it_is_right_in_warmed_shapes_too(kernel, path, device, monkeypatch, scene):
    monkeypatch.setenv("VLLM_SKIP_WARMUP", "true")
    scene.num_blocks = 96
    attention, cache = (
        scene.attention(kernel, device, profile="gaudi3"),
        KVCache(scene.layout(device)),
    )
    attention.warm_up(
        cache, max_num_seqs=9, max_model_len=144, max_num_batched_tokens=64, graphs=False
    )
    scene.check(scene.run(attention, scene.fill(cache, stale=(math.nan, math.nan))))


@pytest.mark.parametrize("queries", [1, 3])
def test_each_of_several_prefixes_is_read_once(kernel, path, device, queries):
    scene = two_prefixes([queries] * 25, heads=8, kv_heads=4, spare_blocks=0)
    distinct = sorted({block for table in scene.tables for block in table})
    scene.tables = [[distinct.index(block) for block in table] for table in scene.tables]
    attention = scene.attention(kernel, device)
    plan, own = plan_of(scene, attention), len(distinct) - 12
    assert plan.path == path
    assert f"12 {SHARED}" in plan.reason
    assert plan.blocks_gathered == 12 + own * (path == "gather")
    assert plan.blocks_sliced <= len(distinct)
    scene.check(scene.run(attention, scene.fill(KVCache(scene.layout(device)))))


def test_a_few_readers_of_one_block_are_not_worth_it(kernel):
    scene = Scene([16, 16, 9], shared_blocks=1)
    assert SHARED not in plan_of(scene, scene.attention(kernel)).reason


def test_prompts_after_a_common_prefix_read_it_once(kernel, device):
    scene = Scene(
        [64 + 9 + i % 3 for i in range(16)], [9 + i % 3 for i in range(16)], shared_blocks=16
    )
    attention = scene.attention(kernel, device)
    plan = plan_of(scene, attention)
    assert (plan.blocks_read, SHARED in plan.reason) == (16 + 16 * 3, True)
    scene.check(scene.run(attention, scene.fill(KVCache(scene.layout(device)))))


def test_drafts_read_no_more_blocks_than_their_sequences(kernel, path):
    plain, drafted = (Scene([30, 21, 17], counts) for counts in ([1, 1, 1], [4, 2, 3]))
    assert len({plan_of(x, x.attention(kernel)).blocks_read for x in (plain, drafted)}) == 1


@always_shared
def test_a_table_may_repeat_a_block(kernel, path, device):
    scene = Scene([12, 12, 12])
    scene.tables = [[1, 1, 1], [1, 1, 1], [2, 1, 1]]
    blocks = {i: scene.random(2, 4, scene.kv_heads) for i in (1, 2)}
    scene.keys, scene.values = zip(
        *(torch.cat([blocks[i] for i in x], 1) for x in scene.tables), strict=True
    )
    scene.check(scene.output(kernel, device))


@pytest.mark.parametrize("threads", [2, 3])
def test_shared_blocks_are_right_on_several_threads(request, threads):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    scene = Scene([300 + i for i in range(70)], [2] * 70, 8, 1, 32, 16, shared_blocks=18)
    assert SHARED in plan_of(scene, scene.attention("fused")).reason
    scene.check(scene.output("fused"))


@pytest.mark.parametrize("where", ["queries", "keys", "values"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 3e38])
def test_a_poisoned_prefix_reaches_only_its_readers(kernel, path, device, where, poison):
    scene = two_prefixes(heads=8, dtype=torch.bfloat16)
    assert SHARED in plan_of(scene, scene.attention(kernel, device)).reason
    clean = scene.output(kernel, device)
    for tensor in getattr(scene, where)[1::2]:
        tensor[:] = poison
    spoilt = scene.output(kernel, device)
    assert torch.equal(spoilt[::2], clean[::2])
    assert poison == 3e38 or spoilt[1::2].isnan().all()


@always_shared
def test_an_fp8_cache_with_scales_shares_its_blocks(kernel, path, device):
    scene = two_prefixes(heads=8, dtype=torch.bfloat16)
    for dense, scale in ((scene.keys, 0.5), (scene.values, 0.25)):
        dense[:] = [(x / scale).to(FP8).bfloat16() * scale for x in dense]
    layout = scene.layout(device, FP8)
    attention = PagedAttention(layout, scene.heads, kernel=kernel)
    assert SHARED in plan_of(scene, attention).reason
    scene.check(scene.run(attention, scene.fill(KVCache(layout, key_scale=0.5, value_scale=0.25))))
