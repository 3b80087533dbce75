"""Windowed layers beside full ones, with a block table for each of vLLM's groups."""

import pytest

from tests.engines import GRAPHS_ON_DEMAND, check_greedy, counters, vllm_metric
from tests.models import random_prompts
from tests.pool.pooled import entry_files, flip_last_byte, pool

PADDED = {"VLLM_ENABLE_BUCKETING": "true", "HPU_ATTN_KERNEL": "portable", "VLLM_DEFRAG": "true"}
SLICED = PADDED | {"VLLM_CONTIGUOUS_PA": "true", "VLLM_SKIP_WARMUP": "true"}
DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}


def gemma3(tiny_model, windowed=2, window=11, **changes):
    kinds = ["sliding_attention"] * windowed + ["full_attention"]
    sizes = {"head_dim": 16, "num_hidden_layers": len(kinds), "sliding_window": window}
    return tiny_model("gemma3_text", layer_types=kinds, **sizes, **changes)


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        (SLICED, {"speculative_config": DRAFTS}),
        (GRAPHS_ON_DEMAND, {"scheduling_policy": "priority"}),
    ],
    ids=["drafts", "graphs"],
)
def test_tokens_are_right_with_freed_blocks_cached_prefixes_and_preemption(
    engine, tiny_model, flags, arguments
):
    model = gemma3(tiny_model)
    # One sequence of 128 tokens would take 48 blocks, were none freed.
    with engine(model, flags, num_gpu_blocks_override=42, **arguments) as running:
        for seed in (0, 0):
            check_greedy(running, model, random_prompts([9, 3, 30, 17, 1, 22], 32, seed), 30)
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert vllm_metric(running, "vllm:prefix_cache_hits") > 0
        assert flags is not SLICED or counters(running)["block_copies"] > 0


@pytest.mark.parametrize("kind", ["mixed", "mistral"])
def test_the_pool_serves_them_whichever_way_it_was_filled(engine, tiny_model, tmp_path, kind):
    model = gemma3(tiny_model) if kind == "mixed" else tiny_model("mistral")
    prompts = random_prompts([70, 41])
    with engine(model, SLICED, **pool(tmp_path), enable_prefix_caching=False) as running:
        check_greedy(running, model, prompts)
        check_greedy(running, model, [prompts[0][:50], *prompts])
        assert running.pool_counters()["hit_blocks"] == (
            6 + 8 + 5 if kind == "mixed" else 2 + 2 + 2
        )
    with engine(model, **pool(tmp_path), disable_hybrid_kv_cache_manager=True) as running:
        check_greedy(running, model, prompts)
        assert running.pool_counters()["hit_blocks"] == 8 + 5


@pytest.mark.parametrize("kind", ["mixed", "mistral"])
def test_a_load_that_fails_halfway_is_computed_from_the_start(engine, tiny_model, tmp_path, kind):
    model = gemma3(tiny_model) if kind == "mixed" else tiny_model("mistral")
    [prompt] = random_prompts([70])
    with engine(model, **pool(tmp_path), enable_prefix_caching=False) as running:
        check_greedy(running, model, [prompt[:57]], 1)
        sound = {*entry_files(tmp_path)}
        check_greedy(running, model, [prompt], 1)
        [last] = {*entry_files(tmp_path)} - sound
        flip_last_byte(last)
        check_greedy(running, model, [prompt])
        assert running.pool_counters()["entry_errors"] == 1


def test_four_times_as_many_long_sequences_of_gemma_3_fit(engine, tiny_model):
    """The engine's own block manager takes 32,768 tokens in chunks, until its blocks run out."""
    from vllm import SamplingParams
    from vllm.v1.request import Request

    def sequences_that_fit(running):
        manager = running.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager
        for count in range(99):
            request = Request(str(count), [3] * 32768, SamplingParams(), None)
            for tokens in [2048] * 15 + [2047, 1]:
                if not manager.allocate_slots(request, tokens):
                    return count
                request.num_computed_tokens += tokens
        raise AssertionError("The blocks never run out.")

    model, counts = gemma3(tiny_model, 5, 1024, max_position_embeddings=32800), []
    limits = {"block_size": 128, "max_model_len": 32800, "max_num_batched_tokens": 2048}
    memory = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 2**28}
    for off in (True, False):
        switches = {"disable_hybrid_kv_cache_manager": off, "enable_prefix_caching": False}
        with engine(model, **limits, **memory, **switches) as running:
            counts.append(sequences_that_fit(running))
    assert counts[1] >= 4 * (counts[0] + 1) > 4


def test_an_override_that_held_one_whole_sequence_still_does(engine, tiny_model):
    model = gemma3(tiny_model)
    with engine(model, num_gpu_blocks_override=17) as running:
        check_greedy(running, model, random_prompts([115]))
