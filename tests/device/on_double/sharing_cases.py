"""Shared blocks, latents, chunks and scales in the program that a card runs."""

import math

import pytest
import torch
from habana_frameworks import machine
from hypothesis import given, settings

from hpu_attn import KVCache, PagedAttention
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.kernels.kernel import Part
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.attention.planning.tables import read_batch
from hpu_attn.attention.reference import dense_attention
from hpu_attn.config.settings import Settings
from hpu_attn.device.registry import device_for
from hpu_attn.engine.context import ContextEntry
from hpu_attn.engine.groups.paged import AttentionLayer
from hpu_attn.engine.options import Options
from tests.attention.kernels.test_latent import deepseek, latent_scenes
from tests.attention.kernels.test_packed import packed, three_prompts  # noqa: F401
from tests.attention.kernels.test_sharing import SHARED, plan_of, two_prefixes
from tests.scenes import Scene, forking_scenes


def relative_error(output, expected):
    return float((output - expected).norm() / expected.norm())


@settings(max_examples=25)
@given(scene=forking_scenes([torch.float32]) | latent_scenes())
def test_outputs_and_log_sum_exps_match_the_oracle(path, monkeypatch, scene):
    monkeypatch.setenv("HPU_ATTN_EXACT_LOGITS", "true")
    attention, cache = scene.attention("portable"), KVCache(scene.layout())
    scene.fill(cache, stale=(math.nan, math.nan))
    plan = plan_of(scene, attention)
    output, lse = attention.run(torch.cat(scene.queries), cache, plan, return_lse=True)
    scene.check(output)
    tolerance = 0.05 if scene.dtype == torch.bfloat16 else 1e-3
    torch.testing.assert_close(lse.double(), scene.expected_lse(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("build", [two_prefixes, deepseek])
@pytest.mark.parametrize("where", ["queries", "keys", "values"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 3e38])
def test_a_poisoned_prefix_reaches_only_its_readers(path, build, where, poison):
    scene, before = build(dtype=torch.bfloat16), machine.calls["sdpa"]
    assert SHARED in plan_of(scene, scene.attention("portable")).reason
    clean = scene.output("portable")
    assert machine.calls["sdpa"] - before == (build is two_prefixes)
    assert relative_error(clean, scene.expected()) < 0.01
    for tensor in getattr(scene, where)[1::2]:
        tensor[:] = poison
    spoilt = scene.output("portable")
    assert torch.equal(spoilt[::2], clean[::2])
    assert poison == 3e38 or spoilt[1::2].isnan().all()


@pytest.mark.parametrize("build", [two_prefixes, deepseek])
def test_an_fp8_cache_shares_its_blocks(path, build):
    scene = build(dtype=torch.bfloat16)
    cache = scene.fill(KVCache(scene.layout(dtype=FP8), key_scale=0.5))
    output = scene.run(PagedAttention(cache.layout, scene.heads, kernel="portable"), cache)
    assert relative_error(output, scene.expected()) < 0.08


@pytest.mark.parametrize("queries", [1, 3, 21])
@pytest.mark.parametrize("stored", [torch.float32, FP8])
def test_a_layer_keeps_to_its_chunks_and_uses_a_checkpoints_scales(queries, stored):
    """Unscaled, these keys would lose their precision, and these values would all saturate."""
    dtype = torch.bfloat16 if stored == FP8 else stored
    scene = Scene([30] * 12, [queries] * 12, shared_blocks=6, dtype=dtype)
    query, size = torch.cat(scene.queries), scene.block_size
    scene.keys, scene.values = [x / 128 for x in scene.keys], [x * 4096 for x in scene.values]
    settings = Settings.from_env({"HPU_ATTN_KERNEL": "portable", "HPU_ATTN_PROFILE": "gaudi2"})
    options = Options.of(device_for("cpu"), settings, stored)
    layer = AttentionLayer(4, 2, 16, scale=32, chunk_size=17)
    layer.set_scales(1 / 128 / 64, 64)
    cache = KVCache(scene.layout(dtype=stored), profile="gaudi2")
    layer.attach(layer.with_scales(cache, options), ContextEntry(), options)
    scene.fill(layer.cache)
    batch = read_batch(scene.tables, scene.seq_lens, scene.query_lens, scene.num_blocks, size, 17)
    [plan] = (
        Planner(StepTime.of_attention(options.profile, layer.kernel.size, 4), None)
        .plan(batch)
        .parts
    )
    positions = torch.from_numpy(batch.positions_and_slots()[0])
    part = Part.on(query.device, plan.shape, plan.index)._replace(positions=positions)
    dense = zip(scene.queries, scene.keys, scene.values, strict=True)
    expected = torch.cat([dense_attention(*x, scale=32, chunk_size=17) for x in dense])
    output = layer.kernel.run(query, layer.cache, [part])
    assert relative_error(output, expected) < (0.08 if stored == FP8 else 1e-5)


@pytest.mark.parametrize("where", ["queries", "keys", "values"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 3e38])
def test_packed_prompts_run_on_fused_sdpa_and_keep_a_poison_apart(packed, where, poison):  # noqa: F811
    scene = three_prompts(torch.bfloat16)
    calls_before = machine.calls["sdpa"]
    clean = packed(scene, "portable", queries=96, context=48)[0]
    assert machine.calls["sdpa"] > calls_before
    assert relative_error(clean, scene.expected()) < 0.01
    getattr(scene, where)[1][:] = poison
    spoilt = packed(scene, "portable", queries=96, context=48)[0]
    assert torch.equal(spoilt[:40], clean[:40])
    assert torch.equal(spoilt[60:], clean[60:])
