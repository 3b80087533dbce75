"""A latent cache, as for MLA: each value is the start of its key."""

import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_attn import CacheLayout, KVCache, PagedAttention
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.compat import flat_pa_mla
from hpu_attn.tools.bench.peer import latent_arguments
from tests.scenes import Scene, forking_scenes, scenes

LAYOUT = CacheLayout(8, 4, 1, 24, torch.float32, kv_lora_rank=16)


@st.composite
def latent_scenes(draw):
    size, rank = draw(st.sampled_from([(2, 1), (24, 16), (40, 33), (72, 64)]))
    return replace(draw(scenes() | forking_scenes()), head_size=size, kv_lora_rank=rank)


def deepseek(query_lens=None, **more):
    """Eight sequences after each of two prefixes of six blocks."""
    forks, lengths = {i: (i % 2, 6) for i in range(2, 16)}, [27 + i % 5 for i in range(16)]
    return Scene(lengths, query_lens, 16, 1, 72, forks=forks, kv_lora_rank=64, **more)


@settings(max_examples=30)
@given(scene=latent_scenes())
def test_any_batch_matches_the_oracle(kernel, path, device, scene):
    scene.check(scene.output(kernel, device, stale=(math.nan, math.nan)))


def test_it_holds_no_v():
    cache = KVCache(LAYOUT)
    assert cache.value.untyped_storage().data_ptr() == cache.key.untyped_storage().data_ptr()


def test_shared_prefixes_are_read_once_also_from_graphs(
    kernel, path, device, monkeypatch, tmp_path
):
    scene = deepseek()
    blocks = {"sliced": scene.num_blocks} if path == "contiguous" else {"gathered": 32}
    decode = [{"rows": 16, "shared": 12, **blocks}]
    file = {"format_version": 2, "block_size": scene.block_size, "decode": decode, "prompt": []}
    (tmp_path / "buckets.json").write_text(json.dumps(file))
    monkeypatch.setenv("VLLM_BUCKETING_FROM_FILE", str(tmp_path / "buckets.json"))
    monkeypatch.setenv("VLLM_SKIP_WARMUP", "true")
    attention, cache = (
        scene.attention(kernel, device, profile="gaudi3"),
        KVCache(scene.layout(device)),
    )
    attention.warm_up(
        cache, max_num_seqs=16, max_model_len=32, max_num_batched_tokens=16, graphs=True
    )
    assert "12 shared blocks" in attention.plan(scene.tables, scene.seq_lens).reason
    scene.check(scene.run(attention, scene.fill(cache)))


@pytest.mark.parametrize("column", [0, 70])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("queries", [1, 27])
def test_a_bad_latent_reaches_exactly_the_queries_that_see_it(
    kernel, path, device, column, poison, queries
):
    scene = deepseek([queries] * 16)
    clean = scene.output(kernel, device)
    scene.keys[3][-1, :, column] = poison
    output, victim = scene.output(kernel, device), 4 * queries - 1
    others = torch.arange(len(clean)) != victim
    assert torch.equal(output[others], clean[others])
    assert output[victim].isnan().any()


@pytest.mark.parametrize("queries", [1, 27])
def test_fp8_latents_have_one_scale_and_can_be_copied(kernel, path, device, queries):
    scene = deepseek([queries] * 16, dtype=torch.bfloat16)
    for key in scene.keys:
        key[:] = (key * 4).to(FP8).bfloat16() / 4
    cache = scene.fill(KVCache(scene.layout(device, FP8), key_scale=0.25), (math.nan, math.nan))
    backwards = list(reversed(range(scene.num_blocks)))
    cache.copy_blocks(range(scene.num_blocks), backwards)
    scene.tables = [[backwards[block] for block in table] for table in scene.tables]
    scene.check(scene.run(PagedAttention(cache.layout, 16, kernel=kernel), cache))


@pytest.mark.parametrize("apart", [False, True])
def test_the_drop_in_matches_the_oracle(apart):
    scene = Scene([8, 4, 12], None, 4, 1, 24, kv_lora_rank=16)
    cache, query = scene.fill(KVCache(scene.layout())), torch.cat(scene.queries)
    blocks, owners = torch.tensor(
        [(x, i) for i, own in enumerate(scene.tables) for x in own]
    ).T.numpy()
    arguments = latent_arguments(query, cache, blocks, owners, False)
    arguments |= {"block_size": 4, "block_bias": torch.zeros(6, 4)}
    if apart:
        arguments |= {"key_cache": cache.key[..., 16:], "value_cache": cache.value}
    scene.check(flat_pa_mla(**arguments))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: replace(LAYOUT, kv_lora_rank=24), "kv_lora_rank=24 must be below head_size=24"),
        (lambda: replace(LAYOUT, kv_lora_rank=0), "kv_lora_rank=0"),
        (lambda: KVCache(LAYOUT).write(*torch.zeros(2, 1, 1, 24), [0]), "value must be None"),
        (lambda: KVCache(replace(LAYOUT, dtype=FP8), value_scale=2), "has one scale"),
    ],
)
def test_a_misuse_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()
