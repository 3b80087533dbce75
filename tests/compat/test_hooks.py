"""The host's fetch and matmul modules, and arguments that are refused."""

import math

import pytest
import torch

from hpu_attn.compat import flat_pa, kernel
from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Precision
from tests.compat.calls import call
from tests.scenes import Scene


@pytest.mark.parametrize(
    ("hook", "doubled"),
    [
        ("batch2block_matmul_op", "queries"),
        ("keys_fetch_func", "keys"),
        ("matmul_qk_op", "keys"),
        ("values_fetch_func", "values"),
        ("matmul_av_op", "values"),
        ("block2batch_matmul_op", "values"),
    ],
)
def test_the_result_of_each_hook_is_used(path, hook, doubled):
    scene = Scene([9, 3])
    keywords = call(scene, path)
    output = flat_pa(**keywords | {hook: lambda x, y: 2 * keywords[hook](x, y)})
    setattr(scene, doubled, [2 * tensor for tensor in getattr(scene, doubled)])
    scene.check(output)


def test_modules_get_nothing_larger_than_they_were_calibrated_on(path):
    scene = Scene([64, 3], head_size=128, block_size=32)
    for values in scene.values:
        values.fill_(1)
    keywords = call(scene, path)
    flat_pa(**keywords)

    def largest(hook, factor):
        return max(float(seen[factor].abs().max()) for seen in keywords[hook].seen)

    scaled_query = float(keywords["query"].abs().max()) * keywords["scale"]
    assert scaled_query / 2 < largest("batch2block_matmul_op", 1) <= scaled_query
    assert scaled_query / 2 < largest("matmul_qk_op", 0) <= scaled_query
    assert largest("matmul_av_op", 0) == 1
    assert largest("block2batch_matmul_op", 1) == pytest.approx(1)


def test_modules_may_answer_in_bfloat16_as_fp8_ones_do(path):
    scene = Scene([40, 9], dtype=torch.bfloat16)
    keywords = call(scene, path)
    narrow = {name: lambda x, y: (x @ y).bfloat16() for name in keywords if "matmul" in name}
    scene.check(flat_pa(**keywords | narrow))


def test_values_may_be_weighed_in_bfloat16_as_on_an_accelerator(path, monkeypatch):
    monkeypatch.setattr(kernel, "level_on", lambda *_: (Precision.EXACT, False))
    scene = Scene([40, 9], dtype=torch.bfloat16)
    scene.check(flat_pa(**call(scene, path, stale=(math.nan, math.nan))))


def test_a_nan_from_a_module_stays_in_its_request():
    def faulty(weights, values):
        return (weights @ values).index_fill(0, torch.tensor(0), math.nan)

    output = flat_pa(**call(Scene([9, 3])) | {"matmul_av_op": faulty})
    assert output[0].isnan().all()
    assert output[1].isfinite().all()


def test_scales_reach_the_fetch_of_an_fp8_cache(path):
    scene = Scene([9, 3])
    keywords = call(scene, path)
    fetch, size = keywords["keys_fetch_func"], scene.block_size
    key, value = (keywords[x].to(torch.float8_e4m3fn) for x in ("key_cache", "value_cache"))
    random = torch.Generator().manual_seed(0)
    key_by_slot, value_by_slot = 0.5 + torch.rand(2, len(key), 2, 1, generator=random)
    value_by_block = 0.5 + torch.rand(len(key) // size, 2, 16, generator=random)
    output = flat_pa(
        **keywords
        | {
            "key_cache": key,
            "value_cache": value,
            "k_scales": key_by_slot,
            "v_scales": (value_by_slot, value_by_block),
            "keys_fetch_func": lambda cache, blocks, scales: fetch(cache.float() * scales, blocks),
            "values_fetch_func": lambda cache, blocks, scales: fetch(
                cache.float() * scales[0] * scales[1][:, None], blocks
            ),
        }
    )
    key = key.float() * key_by_slot
    value = value.float() * value_by_slot * value_by_block.repeat_interleave(size, 0)
    scene.keys, scene.values = ([x[scene.slots(i)] for i in range(2)] for x in (key, value))
    scene.check(output)


def test_scales_are_not_dropped_when_the_fetch_cannot_take_them():
    keywords = call(Scene([9, 3]))
    with pytest.raises(InputError, match="takes no `scales`"):
        flat_pa(**keywords | {"k_scales": torch.ones(len(keywords["key_cache"]), 2, 1)})


def test_keywords_that_cannot_matter_are_accepted():
    scene = Scene([9, 3])
    scene.check(flat_pa(**call(scene) | {"fsdpa_op": object(), "kv_lora_rank": None}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits_soft_cap": 30.0}, "does not know the argument 'logits_soft_cap'"),
        ({"kv_lora_rank": 512}, "does not know the argument 'kv_lora_rank'"),
        ({"block_size": None}, "does not fit block_size=None"),
        ({"block_size": 5}, r"key_cache has shape \[32, 2, 16\].*block_size=5"),
        ({"key_cache": torch.zeros(4, 8, 2, 16)}, "does not fit block_size=4"),
        ({"query": torch.zeros(2, 2, 64)}, r"query has shape \[2, 2, 64\]"),
        ({"query": torch.zeros(2, 1, 48)}, "a multiple of the cache's 2"),
        ({"block_mapping": torch.zeros(5, 3)}, r"\[entries, batch\], here \[5, 2\]"),
        ({"block_groups": None}, "block_groups=None must be a tensor"),
        ({"block_bias": torch.zeros(5, 8)}, "block_bias has shape"),
        ({"position_bias": torch.zeros(5, 2, 4)}, "position_bias has shape"),
        ({"sinks": torch.zeros(2)}, "sinks has shape"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        flat_pa(**call(Scene([9, 3])) | change)


def test_a_span_longer_than_the_cache_is_refused():
    with pytest.raises(InputError, match="20 entries, but the fetch returned 8"):
        flat_pa(**call(Scene([9, 3]), "contiguous", bucket=20))
