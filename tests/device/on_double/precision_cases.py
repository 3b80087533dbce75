"""The level and the FP8 scales that start-up chooses, in the mode that is really used."""

import importlib
import math
import sys
from unittest.mock import patch

import pytest
import torch
from habana_frameworks import machine

from hpu_attn import KVCache, PagedAttention
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.compat import flat_pa, level
from hpu_attn.config.settings import Precision
from hpu_attn.engine.sampling import Variant, sampler
from tests.compat import calls
from tests.compat.host import BACKEND, write_attention
from tests.device.on_double.engine_cases import assert_steps_overlap
from tests.device.on_double.engines import engine_on_double
from tests.device.on_double.expert_cases import FLAGS
from tests.doubles.stand_in import DEVICE
from tests.engines import counters, greedy
from tests.models import random_prompts
from tests.ranges import LOUD_TOKEN, decode_error, quiet, save_qwen2, save_wide_model
from tests.scenes import Scene

# Only torch.compile rounds the cheap form, so only there is the exact level worth its cost.
IN_GRAPHS = "float32" if machine.lazy else "exact"
PROMPTS = quiet(random_prompts([5, 20, 11]))


def with_large_logits():
    """One channel adds 1,024 to every logit, where bfloat16 has steps of 8."""
    scene = Scene([20, 7, 33], dtype=torch.bfloat16)
    for heads in (*scene.queries, *scene.keys):
        heads[..., 0] = 64
    return scene


def host_call(scene, path="gather"):
    keywords = calls.call(scene, path)
    return keywords | {name: torch.matmul for name in keywords if "matmul" in name}


@pytest.mark.parametrize("graphs", [True, False])
def test_the_library_keeps_float32_logits_before_and_after_warm_up(monkeypatch, graphs):
    for flag in (FLAGS | {"VLLM_FP32_SOFTMAX": "true"}).items():
        monkeypatch.setenv(*flag)
    scene = with_large_logits()
    attention, cache = scene.attention(), scene.fill(KVCache(scene.layout()))
    scene.check(scene.run(attention, cache))
    limits = {"max_num_seqs": 4, "max_model_len": 40, "max_num_batched_tokens": 8}
    attention.warm_up(cache, **limits, graphs=graphs)
    scene.check(scene.run(attention, cache))
    assert attention.late_compilations == 0
    in_use = attention._kernel.arithmetic.precision(torch.bfloat16)
    assert in_use.name.lower() == (IN_GRAPHS if graphs else "float32")


def test_large_logits_less_than_double_qwen2s_error(tmp_path):
    options = {"dtype": "bfloat16", "kv_cache_memory_bytes": 2**18}
    errors = []
    flags = FLAGS | {"VLLM_SKIP_WARMUP": "true", "VLLM_FULL_WARMUP": "false"}
    for bias, eager in ((0, True), (64, False)):
        model = save_qwen2(tmp_path / str(bias), bias)
        with engine_on_double(model, flags, enforce_eager=eager, **options) as (engine, _):
            errors.append(decode_error(engine, model, PROMPTS[1:2], count=12))
            assert engine.reports()[0]["precision"] == ("float32" if eager else IN_GRAPHS)
    assert errors[1] < 2 * errors[0]


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The attention class of a host that the drop-in has adopted."""
    (tmp_path / "vllm_gaudi/extension").mkdir(parents=True)
    (tmp_path / "vllm_gaudi/extension/ops.py").write_text("from hpu_attn.compat import flat_pa")
    write_attention(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with patch.dict(level._HOSTS), patch.dict(level._FOR_FLOAT32):
        assert level.adopt("vllm_gaudi.extension")
        yield importlib.import_module(BACKEND).HPUAttentionImpl
    for name in [name for name in sys.modules if name.startswith("vllm_gaudi")]:
        del sys.modules[name]


def test_the_drop_in_keeps_float32_logits_in_the_hosts_graphs(host, monkeypatch):
    monkeypatch.setenv("VLLM_FP32_SOFTMAX", "true")
    scene = with_large_logits()
    layer, call = host(scene.head_size), host_call(scene)
    caches = call["key_cache"], call["value_cache"]
    slots = torch.stack([scene.slots(i)[-1] for i in range(3)])
    key, value = (cache[slots].flatten(1) for cache in caches)
    output = torch.zeros(3, scene.heads, scene.head_size, dtype=torch.bfloat16)

    def program():
        output.copy_(layer.forward(None, None, key, value, caches, slots, call))

    DEVICE.graphs.capture(program)()
    scene.check(output)
    assert level.level_on("cpu", torch.matmul, False) == (Precision.FLOAT32, False)
    assert Precision(level.level_on("cpu", torch.matmul, True)[0]).name.lower() == IN_GRAPHS


@pytest.mark.parametrize("wide", ["false", "true"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_value_in_the_hosts_cache_spoils_its_request_alone(
    host, monkeypatch, path, wide, poison
):
    monkeypatch.setenv("VLLM_FP32_SOFTMAX", wide)
    scene = Scene([9, 6, 3], dtype=torch.bfloat16)
    layer, call = host(scene.head_size), host_call(scene, path)
    clean = flat_pa(**call)
    # A token of the first request, and what an earlier one left at the end of the second's block.
    slots = torch.stack([scene.slots(0)[4], scene.slots(1)[-1] + 1])
    key, value = torch.ones(2, 2, scene.kv_heads * scene.head_size, dtype=torch.bfloat16)
    value[:, 3] = poison
    caches = call["key_cache"], call["value_cache"]
    output = layer.forward(None, None, key, value, caches, slots, call)
    assert output[0, :2].isnan().all()
    assert torch.equal(output[1:], clean[1:])


def test_a_nan_in_a_callers_own_v_is_not_hidden(path):
    scene = Scene([9, 6], dtype=torch.bfloat16)
    clean = flat_pa(**host_call(scene, path))
    scene.values[0][4, 0, 3] = math.nan
    output = flat_pa(**host_call(scene, path))
    assert output[0, :2].isnan().all()
    assert torch.equal(output[1], clean[1])


@pytest.mark.parametrize("factor", [2.0**-12, 2.0**12])
def test_queries_of_any_size_meet_an_fp8_cache(path, factor):
    """Cast as they are, these would vanish or saturate."""

    def output_with(factor):
        scene = Scene([300, 41], None, 8, 2, 128, 128, torch.bfloat16)
        scene.queries = [query * factor for query in scene.queries]
        scene.keys = [key / factor for key in scene.keys]
        cache = scene.fill(KVCache(scene.layout(dtype=FP8), key_scale=1 / factor))
        return scene.run(PagedAttention(cache.layout, scene.heads), cache), scene.expected()

    output, expected = output_with(factor)
    assert (output - expected).norm() < expected.norm() / 16
    assert torch.equal(output, output_with(1)[0])


def test_measured_scales_and_the_count_of_saturation_are_held_in_graphs(tmp_path):
    model = save_wide_model(tmp_path)
    options = {"dtype": "bfloat16", "kv_cache_dtype": "fp8", "kv_cache_memory_bytes": 2**16}
    with (
        patch.object(sampler, "graph_variants", lambda config: (Variant(logprobs=True),)),
        engine_on_double(model, FLAGS, **options) as (engine, worker),
    ):
        warm = machine.calls.copy()
        assert_steps_overlap(engine, worker)
        assert decode_error(engine, model, PROMPTS) < 1 / 16  # as much as one rounding to FP8
        before = counters(engine)["saturated_kv"]
        greedy(engine, [[7, LOUD_TOKEN, 9, LOUD_TOKEN, 8]], 1)
        assert counters(engine)["saturated_kv"] == before + 2
        served = machine.calls - warm
    assert served["capture"] == served["compile"] == 0 < served["fp8_gemm"]
    assert not machine.eager_nodes
    assert not machine.copied_inputs
