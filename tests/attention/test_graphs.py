"""Warm-up and replay through the library."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings

from hpu_attn import KVCache, PagedAttention
from hpu_attn.config.errors import CompilationError
from hpu_attn.device.memory import MemoryState
from tests.scenes import Scene, scenes

LIMITS = {"max_num_seqs": 4, "max_model_len": 40, "max_num_batched_tokens": 16}
# Enough blocks for every step, so that all can use one cache.
STEPS = [
    ([7, 30, 12], None),
    ([40], None),
    ([9, 9, 9, 9, 9, 9], None),
    ([20, 5, 33], [1, 5, 30]),
    ([8, 31, 13], None),
]


@pytest.fixture(autouse=True)
def _few_graphs(monkeypatch):
    monkeypatch.setenv("HPU_ATTN_DECODE_GRAPHS", "4")
    monkeypatch.setenv("HPU_ATTN_PROMPT_GRAPHS", "2")


def scene_of(seq_lens, query_lens=None, seed=0):
    scene = Scene(seq_lens, query_lens, shared_blocks=seed % 3, seed=seed)
    scene.num_blocks = 32
    return scene


def warmed(kernel=None, device="cpu", **options):
    scene = scene_of([20, 9])
    attention, cache = scene.attention(kernel, device), scene.fill(KVCache(scene.layout(device)))
    return attention, cache, attention.warm_up(cache, **LIMITS, graphs=True, **options)


def test_replays_follow_new_inputs_and_nothing_compiles(kernel, path, device, monkeypatch):
    monkeypatch.setenv("VLLM_FULL_WARMUP", "true")
    attention, cache, summary = warmed(kernel, device)
    assert summary.captured == summary.warmed > 0
    # From here on the kernels' Python cannot run, so only a replay can give the right answer.
    monkeypatch.setattr("hpu_attn.attention.kernels.kernel.PortableDecode", None)
    monkeypatch.setattr("hpu_attn.attention.kernels.kernel.PortablePrefill", None)
    monkeypatch.setattr("hpu_attn.attention.kernels.kernel.fused_attention", None)
    for seed, step in enumerate(STEPS):
        for buffers in attention._warmed._buffers.values():
            for buffer in buffers:
                buffer.fill_(torch.nan)
        scene = scene_of(*step, seed)
        scene.check(scene.run(attention, scene.fill(cache)))
    assert attention.late_compilations == 0


@settings(max_examples=25)
@given(scene=scenes())
def test_any_batch_is_right_when_padded_and_split(kernel, path, device, scene):
    attention = scene.attention(kernel, device)
    cache = scene.fill(KVCache(scene.layout(device)), stale=(torch.nan, torch.nan))
    attention.warm_up(
        cache, max_num_seqs=3, max_model_len=150, max_num_batched_tokens=64, graphs=False
    )
    scene.check(scene.run(attention, cache))


@pytest.mark.parametrize("query_lens", [[1], [3]])
def test_padded_rows_are_finite_in_float16(kernel, path, device, query_lens, monkeypatch):
    monkeypatch.setenv("HPU_ATTN_DECODE_GRAPHS", "2")
    monkeypatch.setenv("HPU_ATTN_PROMPT_GRAPHS", "1")
    scene = Scene([4], query_lens, dtype=torch.float16)
    scene.tables = [[0]]  # Padding reads block 0 too.
    attention, cache = scene.attention(kernel, device), scene.fill(KVCache(scene.layout(device)))
    attention.warm_up(cache, **LIMITS)
    scene.check(scene.run(attention, cache))
    output = attention._warmed._buffers[torch.float16].output
    assert attention.plan(scene.tables, [4], query_lens).blocks_read > 1
    assert output.isfinite().all()


def test_an_fp8_cache_replays(kernel, path):
    scene = Scene([20, 9], [1, 9], dtype=torch.bfloat16)
    layout = scene.layout(dtype=torch.float8_e4m3fn)
    cache = scene.fill(KVCache(layout, key_scale=0.5))
    attention = PagedAttention(layout, scene.heads, kernel=kernel)
    eager = scene.run(attention, cache)
    attention.warm_up(cache, **LIMITS, graphs=True)
    torch.testing.assert_close(scene.run(attention, cache), eager)
    assert attention.late_compilations == 0


def test_warm_up_leaves_the_cache_as_it_was_and_reports(device, caplog, capsys):
    with caplog.at_level(logging.INFO, "hpu_attn"):
        _, cache, summary = warmed(device=device)
    scene = scene_of([20, 9])
    untouched = scene.fill(KVCache(scene.layout(device)))
    assert torch.equal(cache.key, untouched.key)
    assert torch.equal(cache.value, untouched.value)
    assert summary.warmed == 6
    assert "Warmed 6 shapes" in caplog.text
    assert "6/6" in capsys.readouterr().err


def test_decodes_are_warmed_before_prompts_and_the_largest_of_each_first():
    attention = warmed()[0]
    shapes = [key.shape for key in attention._warmed.graphs._ready]
    assert set(shapes[:4]) == set(attention._planner._buckets.decode_parts)
    assert len(shapes) == 6
    times = [attention._time.of_part(shape) for shape in shapes]
    for phase in (times[:4], times[4:]):
        assert phase[0] == max(phase) != phase[-1]


def test_a_padded_plan_serves_a_layer_that_was_not_warmed(kernel):
    attention, cache, _ = warmed(kernel)
    scene = scene_of([20, 5, 9], [1, 5, 1])
    plan = attention.plan(scene.tables, scene.seq_lens, scene.query_lens)
    scene.check(scene.attention(kernel).run(torch.cat(scene.queries), scene.fill(cache), plan))


def test_skipping_warm_up_keeps_the_buckets_and_counts_each_compilation(monkeypatch, caplog):
    scene = scene_of([9])
    padded = warmed()[0].plan(scene.tables, [9]).blocks_read
    monkeypatch.setenv("VLLM_SKIP_WARMUP", "true")
    attention, cache, summary = warmed()
    assert summary.warmed == 0
    assert attention.plan(scene.tables, [9]).blocks_read == padded > 3
    for _ in range(2):
        scene.check(scene.run(attention, scene.fill(cache)))
    assert attention.late_compilations == 1
    assert "Compiling after warm-up (1 so far): decode of" in caplog.text


def test_a_late_compilation_is_an_error_under_full_warm_up(monkeypatch):
    monkeypatch.setenv("VLLM_FULL_WARMUP", "1")
    attention, cache, _ = warmed()
    with pytest.raises(CompilationError, match=r"VLLM_FULL_WARMUP.*decode of"):
        scene_of([9]).run(attention, KVCache(cache.layout))


def test_shapes_past_the_memory_budget_run_without_a_graph(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_GRAPH_RESERVED_MEM", "0.25")
    in_use = iter(range(0, 10**6, 100))
    device = scene_of([1]).attention()._device
    monkeypatch.setattr(device.memory, "state", lambda: MemoryState(1000, 1000))
    monkeypatch.setattr(device.memory, "in_use", lambda: next(in_use))
    attention, cache, summary = warmed()
    assert (summary.warmed, summary.captured, summary.graph_bytes) == (6, 2, 200)
    assert "4 shapes run without a graph" in caplog.text
    scene = scene_of([3])
    scene.check(scene.run(attention, scene.fill(cache)))
    assert attention.late_compilations == 0


def test_a_sequence_beyond_the_limits_is_named(monkeypatch):
    monkeypatch.setenv("VLLM_CONTIGUOUS_PA", "false")
    with pytest.raises(ValueError, match="larger max_model_len"):
        warmed()[0].plan([list(range(30))], [120], [2])


def test_threads_that_share_a_warmed_object_get_their_own_results():
    attention, cache, _ = warmed()
    scene = scene_of([20, 9])
    plans = [attention.plan([scene.tables[i]], [scene.seq_lens[i]]) for i in range(2)]
    expected = [attention.run(scene.queries[i], cache, plans[i]) for i in range(2)]

    def wrong(i):
        results = (attention.run(scene.queries[i], cache, plans[i]) for _ in range(300))
        return sum(not torch.equal(result, expected[i]) for result in results)

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(wrong, range(2))) == [0, 0]
