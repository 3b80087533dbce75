from dataclasses import replace

import pytest
import torch
from hypothesis import given

from hpu_attn import CacheLayout, KVCache, PagedAttention
from tests.scenes import scenes

LAYOUT = CacheLayout(2, 4, 1, 2, torch.float32)
FP8 = torch.float8_e4m3fn
ONES = torch.ones(2, 1, 2)


def test_slot_minus_one_is_skipped(device):
    cache = KVCache(replace(LAYOUT, device=device))
    cache.write(ONES.to(device), 2 * ONES.to(device), torch.tensor([-1, 7], dtype=torch.int32))
    assert cache.key[:8, 0, 0].tolist() == [0] * 7 + [1]
    assert cache.value[:8, 0, 0].tolist() == [0] * 7 + [2]


def test_a_write_large_enough_to_be_grouped_stores_the_same(device):
    cache = KVCache(CacheLayout(9, 128, 4, 128, torch.bfloat16, device))
    key, value = torch.randn(1024, 8, 128).bfloat16().to(device).chunk(2, 1)
    slots = torch.arange(1024).roll(300) + 100
    slots[[0, 500]] = -1
    cache.write(key, value, slots)
    for stored, tokens in ((cache.key, key), (cache.value, value)):
        expected = torch.zeros(9 * 128, 4, 128, dtype=torch.bfloat16)
        expected[slots[slots >= 0]] = tokens.cpu()[slots >= 0]
        assert torch.equal(stored[: 9 * 128].cpu(), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slot_mapping": [0, 8]}, "Token 1 has slot 8, out of range for a cache of 8 slots"),
        ({"slot_mapping": torch.tensor([0, -2])}, "slot -2"),
        ({"slot_mapping": [0]}, "key has 2 tokens, value 2 and slot_mapping 1"),
        ({"slot_mapping": torch.zeros(2)}, "dtype torch.float32"),
        ({"slot_mapping": torch.tensor([[0, 1]])}, r"shape \[1, 2\]"),
        ({"slot_mapping": torch.tensor([0, 1], device="meta")}, "device meta"),
        ({"value": ONES.half()}, "value has dtype torch.float16"),
        ({"value": ONES[:1]}, "value 1"),
        ({"value": torch.ones(2, 2, 1)}, r"value has shape \[2, 2, 1\]"),
        ({"key": ONES.to("meta")}, "key is on device meta"),
        ({"key": [1, 2]}, "key must be a tensor"),
    ],
)
def test_a_bad_write_is_named_and_changes_nothing(changes, message):
    cache = KVCache(LAYOUT)
    with pytest.raises(ValueError, match=message):
        cache.write(**{"key": ONES, "value": ONES, "slot_mapping": [0, 1]} | changes)
    assert not cache.key.any()
    assert not cache.value.any()


@pytest.mark.parametrize(
    "change",
    [
        {"num_blocks": 0},
        {"block_size": 1.5},
        {"head_size": True},
        {"dtype": torch.int8},
        {"device": "tpu"},
    ],
)
def test_a_bad_layout_is_named(change):
    [(name, value)] = change.items()
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        replace(LAYOUT, **change)


@given(scene=scenes())
def test_an_fp8_cache_is_exact_attention_over_the_rounded_values(kernel, path, device, scene):
    layout = scene.layout(device, FP8)
    cache = scene.fill(KVCache(layout, key_scale=0.25, value_scale=2), stale=(torch.nan, torch.inf))
    attention = PagedAttention(layout, scene.heads, kernel=kernel, **scene.options)
    scene.keys = [(key.float() * 4).to(FP8).float() / 4 for key in scene.keys]
    scene.values = [(value.float() / 2).to(FP8).float() * 2 for value in scene.values]
    scene.check(scene.run(attention, cache))


@pytest.mark.parametrize(("profile", "most"), [("gaudi2", 240), ("gaudi3", 448)])
def test_fp8_saturates_at_the_profiles_maximum(kernel, profile, most):
    layout = replace(LAYOUT, dtype=FP8)
    cache = KVCache(layout, value_scale=2, profile=profile)
    cache.write(ONES[:1], torch.tensor([[[1e6, -1e6]]]), [0])
    attention = PagedAttention(layout, 1, kernel=kernel, profile=profile)
    output = attention.run(ONES[:1], cache, attention.plan([[0]], [1]))
    assert output.flatten().tolist() == [2 * most, -2 * most]


def test_nan_in_an_fp8_cache_still_shows(kernel):
    layout = replace(LAYOUT, dtype=FP8)
    cache, attention = KVCache(layout), PagedAttention(layout, 1, kernel=kernel)
    cache.write(ONES, torch.tensor([[[1, torch.nan]], [[3, 3]]]), [0, 4])
    output = attention.run(ONES, cache, attention.plan([[0], [1]], [1, 1]))
    assert output[0].isnan().all()
    assert output[1].tolist() == [[3, 3]]


def test_fp8_is_refused_on_the_first_gaudi(monkeypatch):
    monkeypatch.setenv("HPU_ATTN_PROFILE", "gaudi1")
    for build in (KVCache, lambda layout: PagedAttention(layout, 1)):
        with pytest.raises(ValueError, match="gaudi1 profile has no FP8"):
            build(replace(LAYOUT, dtype=FP8))


def test_scales_are_refused_where_they_would_be_ignored():
    with pytest.raises(ValueError, match="only to an FP8 cache"):
        KVCache(LAYOUT, key_scale=2)
