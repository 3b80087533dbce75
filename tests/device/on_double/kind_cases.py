"""MLA, chunked attention and block tables by window, in vLLM's engine on the Gaudi device layer."""

import pytest
from habana_frameworks import machine

from tests.attention_kinds import KINDS
from tests.device.on_double.engines import (
    check_logprobs,
    check_mixed_steps,
    engine_on_double,
    greedy_sampler_only,
    mixed_buckets_only,
)
from tests.engines import check_greedy, counters, vllm_metric
from tests.gemma4 import GEMMA_4, save_gemma_4
from tests.models import random_prompts, save_tiny_model

FLAGS = {
    "HPU_ATTN_DECODE_GRAPHS": "2" if machine.lazy else "1",
    "HPU_ATTN_PROMPT_GRAPHS": "1",
    "VLLM_CONTIGUOUS_PA": str(machine.lazy),
    "VLLM_FULL_WARMUP": "true",
}
OPTIONS = {"dtype": "float32", "kv_cache_memory_bytes": 2**18}
FEW_BUCKETS = {name: value for name, value in FLAGS.items() if name != "VLLM_FULL_WARMUP"}
BLOCKS = {"DeepSeek V3 with q_lora_rank": 10, "Llama 4": 17}


@pytest.mark.parametrize("name", BLOCKS if machine.lazy else [*BLOCKS][:1])
def test_graphs_give_the_tokens_of_transformers_and_nothing_compiles_late(tmp_path, name):
    kind, changes = KINDS[name]
    model = save_tiny_model(tmp_path, kind, **changes)
    options = OPTIONS | {"num_gpu_blocks_override": BLOCKS[name]}
    with (
        greedy_sampler_only(),
        engine_on_double(model, FLAGS, disable_log_stats=False, **options) as (engine, _),
    ):
        warm = machine.calls.copy()
        check_greedy(engine, model, random_prompts([1, 9, 20, 5], shared=17), 24)
        served = machine.calls - warm
        assert served["capture"] == served["compile"] == counters(engine)["late_compilations"] == 0
        assert vllm_metric(engine, "vllm:num_preemptions") > 0
        assert vllm_metric(engine, "vllm:prefix_cache_hits") > 0
    assert not machine.eager_nodes


@pytest.mark.parametrize("name", BLOCKS if machine.lazy else [*BLOCKS][:1])
def test_whole_and_cut_passes_give_the_logprobs_of_transformers(tmp_path, name):
    kind, changes = KINDS[name]
    model = save_tiny_model(tmp_path, kind, **changes)
    flags = {"VLLM_SKIP_WARMUP": "true", "VLLM_CONTIGUOUS_PA": "false"}
    with mixed_buckets_only(), engine_on_double(model, flags, **OPTIONS) as (engine, _):
        check_mixed_steps(engine, model)
    assert not machine.eager_nodes


if machine.lazy:  # scripts/check_bridge.py compiles these models.

    @pytest.mark.parametrize("size", GEMMA_4)
    def test_gemma_4_gives_the_logprobs_of_transformers_in_whole_and_cut_passes(tmp_path, size):
        model = save_gemma_4(tmp_path, size)
        flags = {"VLLM_SKIP_WARMUP": "true", "VLLM_CONTIGUOUS_PA": "false"}
        with mixed_buckets_only(), engine_on_double(model, flags, **OPTIONS) as (engine, worker):
            assert len(worker.runner.caches.tables) > 1
            check_mixed_steps(engine, model)


if not machine.lazy:

    def test_windowed_layers_of_different_block_tables_share_one_graph(tmp_path):
        kinds = ["full_attention", *["sliding_attention"] * 3]
        sizes = {"head_dim": 16, "num_hidden_layers": 4, "sliding_window": 5}
        model = save_tiny_model(tmp_path, "gemma3_text", layer_types=kinds, **sizes)
        with engine_on_double(model, {"VLLM_SKIP_WARMUP": "true"}, **OPTIONS) as (engine, worker):
            before = machine.calls["compile"]
            check_greedy(engine, model, random_prompts([9]), count=1)
            assert len(worker.runner.caches.tables) == 4
            # The embedding, the full layer, the other three, the norm; and three for sampling.
            assert machine.calls["compile"] - before == 4 + 3

    def test_layers_that_share_a_cache_are_right_in_one_graph_and_do_not_copy_it(tmp_path):
        kinds = ["sliding_attention", "full_attention"]
        sizes = {"head_dim": 16, "sliding_window": 5}
        model = save_tiny_model(tmp_path, "gemma3_text", layer_types=kinds, **sizes)
        flags = {"VLLM_SKIP_WARMUP": "true", "VLLM_T_COMPILE_REGIONAL_COMPILATION": "false"}
        with engine_on_double(model, flags | FEW_BUCKETS, **OPTIONS) as (engine, worker):
            windowed, full = worker.runner.caches.by_layer.values()
            assert windowed is full
            check_logprobs(engine, model, random_prompts([50]))
        assert not machine.copied_inputs
