"""The choice of a scale, and the count of what saturates all the same."""

import numpy as np
import pytest
import torch

from hpu_attn import CacheLayout, KVCache, PagedAttention
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.config.settings import Settings
from hpu_attn.device.registry import device_for
from hpu_attn.device.runtime import Runtime
from hpu_attn.engine.counters import Counters
from hpu_attn.engine.kv_scales import scale_for
from hpu_attn.engine.options import Options
from hpu_attn.engine.runner import Runner
from hpu_attn.engine.sampling import SamplerConfig
from hpu_attn.engine.saturation import Saturation
from tests.engine.tiny import GREEDY, LIMITS, VOCABULARY, Request, Scheduler, TinyModel
from tests.scenes import Scene


@pytest.mark.parametrize(
    ("peak", "maximum", "scale"),
    [
        (0, 448, 1),
        (0.125, 448, 1),
        (112, 448, 1),
        (113, 448, 2),
        (61, 240, 2),
        (1000, 448, 16),
        (1000, 240, 32),
        (0.1, 448, 1 / 16),
    ],
)
def test_a_scale_is_a_power_of_two_and_1_where_that_leaves_room(peak, maximum, scale):
    assert scale_for(peak, maximum) == scale


@pytest.mark.parametrize(("profile", "count"), [("gaudi3", 2), ("gaudi2", 3)])
def test_a_cache_counts_the_heads_that_it_clamps_but_not_those_that_it_skips(profile, count):
    cache = KVCache(CacheLayout(2, 4, 2, 2, FP8), key_scale=2, profile=profile)
    key, value = torch.zeros(2, 3, 2, 2)
    key[0, 0] = -1000
    key[0, 1, 0] = 896
    value[1, 0, 1] = 449
    key[2] = value[2] = 1e6
    cache.write(key, value, [0, 1, -1])
    assert cache.saturated.item() == count


def test_a_step_waits_only_for_a_copy_from_long_ago_and_the_count_may_wrap(monkeypatch):
    class Watched(Runtime):
        def download(self, tensors):
            wait, started = super().download(tensors), step
            return lambda: ages.append(step - started) or wait()

    counters, ages = Counters(), []
    monkeypatch.setattr(device_for("cpu"), "runtime", Watched())
    saturation = Saturation(Options.of(device_for("cpu"), Settings(), FP8), counters)
    for step in range(1, 101):
        saturation.count.copy_(torch.from_numpy(np.array([step * 2**26]).astype(np.int32)))
        saturation.after_step()
    assert ages == [32, 32]
    assert counters.snapshot()["saturated_kv"] == 64 * 2**26
    saturation.catch_up()
    assert counters.snapshot()["saturated_kv"] == 100 * 2**26


def test_an_engine_that_falls_idle_has_counted_all_but_its_padding():
    flags = {"VLLM_ENABLE_BUCKETING": "true", "VLLM_SKIP_WARMUP": "true"}
    options = Options.of(device_for("cpu"), Settings.from_env(flags), FP8)
    model, counters = TinyModel(), Counters()
    model.layers["wide"].set_scales(1e-9, 1)
    sampling = SamplerConfig(VOCABULARY, LIMITS.max_num_seqs)
    runner = Runner(model, options, LIMITS, sampling, counters=counters)
    Scheduler(runner, upsets=0).run([Request("a", [1, 2, 3, 4, 5], 3, GREEDY)])
    counted = counters.snapshot()
    assert counted["padding_tokens"] > 0
    assert counted["saturated_kv"] == 2 * (5 + 2)  # Both keys of each token but the last.


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("scale", [2.0**-24, 2.0**15])
def test_a_measured_scale_does_not_push_float16_queries_out_of_their_range(scale, queries):
    scene = Scene([12, 9], [queries] * 2, dtype=torch.float16, options={"scale": 0.25 / scale})
    cache = scene.fill(KVCache(scene.layout(dtype=FP8)))
    attention = PagedAttention(cache.layout, scene.heads, kernel="portable", **scene.options)
    output = scene.run(attention, cache.scaled(torch.tensor(scale), 1.0))
    scene.keys = [key.to(FP8).double() * scale for key in scene.keys]
    scene.values = [value.to(FP8).double() for value in scene.values]
    scene.check(output)
