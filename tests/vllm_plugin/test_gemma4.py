"""Gemma 4: experts, layers that read another's cache, and windows beside heads of another size."""

import shutil
from functools import cache

import pytest
from safetensors.torch import load_file, save_file

from tests.engines import check_greedy, check_prompt_logprobs, counters, vllm_metric
from tests.gemma4 import GEMMA_4, save_gemma_4
from tests.models import random_prompts
from tests.pool.pooled import entry_files, pool
from tests.ranges import decode_error
from tests.vllm_plugin.test_windows import DRAFTS, SLICED

PROMPTS = random_prompts([70, 41])


@pytest.fixture(scope="module")
def gemma_4(tmp_path_factory):
    return cache(lambda size: save_gemma_4(tmp_path_factory.mktemp("gemma4"), size))


def caches_of(running):
    return running.llm.llm_engine.model_executor.driver_worker.worker.runner.caches


@pytest.mark.parametrize(
    ("size", "flags"), [("E2B", {}), ("26B-A4B", SLICED)], ids=["E2B, exact", "26B-A4B, padded"]
)
def test_results_are_right_with_freed_blocks_hits_drafts_and_preemption(
    engine, gemma_4, size, flags
):
    model = gemma_4(size)
    arguments = {"num_gpu_blocks_override": 36, "speculative_config": DRAFTS}
    with engine(model, flags, **arguments) as running:
        assert len(caches_of(running).tables) > 1
        check_prompt_logprobs(running, model, PROMPTS[0])
        for _ in range(2):
            check_greedy(running, model, random_prompts([9, 3, 30, 17, 1, 22, 40, 12], 32), 30)
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert vllm_metric(running, "vllm:prefix_cache_hits") > 0
        assert not flags or counters(running)["block_copies"] > 0


# A block id holds 8 tokens' K and V in float32: of E2B's one full layer, or of the other's two.
@pytest.mark.parametrize(("size", "block_bytes"), [("E2B", 2048), ("26B-A4B", 4096)])
def test_a_block_takes_only_the_memory_of_the_full_layers(engine, gemma_4, size, block_bytes):
    memory = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 100 * block_bytes}
    with engine(gemma_4(size), **memory) as running:
        caches = caches_of(running)
        stored = [tensor for storage in caches.storages for tensor in storage.stored]
        assert len(caches.physical) == 100
        assert sum(tensor.nbytes for tensor in stored) == 101 * block_bytes  # One is for padding.


@pytest.mark.parametrize("size", GEMMA_4)
def test_the_pools_entries_are_the_same_whether_windows_are_freed_or_not(
    engine, gemma_4, tmp_path, size
):
    model = gemma_4(size)
    entries = []
    for keeps_all in (True, False):
        folder = tmp_path / str(keeps_all)
        with engine(model, **pool(folder), disable_hybrid_kv_cache_manager=keeps_all) as running:
            check_greedy(running, model, PROMPTS[:1], 1)
        entries.append({file.name: file.stat().st_size for file in entry_files(folder)})
    assert entries[0] == entries[1]
    for keeps_all in (True, False):
        others = pool(tmp_path / str(not keeps_all))
        with engine(model, **others, disable_hybrid_kv_cache_manager=keeps_all) as running:
            check_greedy(running, model, PROMPTS[:1])
            assert running.pool_counters()["hit_blocks"] == 8


def test_a_layer_reads_a_shared_fp8_cache_with_the_scales_of_its_writer(engine, gemma_4, tmp_path):
    """Keys grow by what queries shrink, so that only the cache's scales can change a result."""
    stretched = shutil.copytree(gemma_4("E2B"), tmp_path / "stretched")
    weights = load_file(stretched / "model.safetensors")
    factors = {"k_norm": 2**10, "q_norm": 2**-10}
    weights = {name: x * factors.get(name.split(".")[-2], 1) for name, x in weights.items()}
    save_file(weights, stretched / "model.safetensors", {"format": "pt"})
    errors = []
    for model in (gemma_4("E2B"), str(stretched)):
        with engine(model, kv_cache_dtype="fp8") as running:
            errors.append(decode_error(running, model, PROMPTS, 4))
            [report] = running.reports()
    assert all(key_scale > 1 for key_scale, _ in report["kv_scales"].values())
    assert len(report["kv_scales"]) == 4
    assert errors[1] < 1.5 * errors[0]


def test_the_flag_for_a_fast_prefill_leaves_the_prompts_logprobs_right(engine, gemma_4):
    with engine(gemma_4("E2B"), kv_sharing_fast_prefill=True) as running:
        check_prompt_logprobs(running, gemma_4("E2B"), PROMPTS[0])


@pytest.mark.parametrize("without", ["num_kv_shared_layers", "hidden_size_per_layer_input"])
def test_a_pipeline_is_refused_for_shared_caches_and_for_per_layer_inputs(engine, gemma_4, without):
    arguments = {"pipeline_parallel_size": 2, "hf_overrides": {without: 0}}
    with (
        pytest.raises(ValueError, match="pipeline parallelism with per-layer inputs or layers"),
        engine(gemma_4("E2B"), **arguments),
    ):
        pass
