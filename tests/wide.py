"""The tests that `scripts/test.sh` leaves to `scripts/test.sh all`, so that CI keeps its time.

Each takes seconds. Most try on another model or on more ranks what a test that stays has tried,
and the rest run a benchmark or a release's check. An entry is a file under `tests/`, with patterns
for the names of its tests.
"""

import os
from fnmatch import fnmatchcase

WIDE = {
    "attention/buckets/test_buckets.py": [
        "test_the_buckets_follow_the_model_and_the_card",
        "test_steps_of_256_tokens_or_more_*many sequences*",
        "test_steps_of_256_tokens_or_more_*long steps*",
    ],
    "attention/kernels/test_sharing.py": ["test_it_is_right_in_warmed_shapes_too*-fused*"],
    "comm/test_all_reduce.py": ["test_the_patterns_replay_across_real_processes?4?"],
    "compat/test_graphs.py": ["test_it_compiles_with_dynamic_shapes_*contiguous*"],
    "engine/test_drafting.py": ["test_warmed_graphs_*[[]head]"],
    "engine/test_one_pass.py": [
        "test_the_model_runs_once_*gather-one table*",
        "test_the_model_runs_once_*gather-chunks*",
        "test_the_model_runs_once_*contiguous-full*",
        "test_the_model_runs_once_*contiguous-a table each*",
    ],
    "scripts/test_fleet.py": [
        "test_a_deployment_gives_*",
        "test_a_step_at_batch_1_*Devstral*",
        "test_a_step_at_batch_1_*Gemma*",
        "test_a_step_at_batch_1_*Laguna*",
        "test_a_step_at_batch_1_*Llama-4*",
        "test_a_step_at_batch_1_*MiniMax*",
        "test_a_step_at_batch_1_*gpt-oss*",
        "test_a_step_at_batch_1_*Qwen3-235B*",
        "test_a_step_at_batch_1_*Qwen3-VL*",
        "test_a_step_at_batch_1_*Qwen3.5-122B*",
        "test_a_step_at_batch_1_*Qwen3.8*",
    ],
    "scripts/test_soak.py": ["test_a_short_soak_loses_nothing"],
    "tools/bench/test_constants.py": ["test_two_ranks_on_the_cpu_time_*"],
    "tools/on_vllm/test_bench_suites.py": [
        "test_placement_keeps_the_span_short_*",
        "test_the_serving_suite_runs",
        "test_an_fp8_cache_raises_a_real_models_perplexity_*",
    ],
    "tools/on_vllm/test_traffic_loops.py": ["test_no_step_of_ours_*gaudi3*"],
    "vllm_plugin/test_async.py": ["test_it_is_the_default_*flags2-2*"],
    "vllm_plugin/test_drafters.py": ["test_two_ranks_*EAGLE-3*", "test_a_head_drafts_beside_*"],
    "vllm_plugin/test_hybrids.py": ["test_ranks_give_*Granite*changes2*", "*Qwen3-Next-changes1*"],
    "vllm_plugin/test_models.py": ["test_a_real_model_*gpt2-false-portable*"],
    "vllm_plugin/test_parallel.py": [
        "test_ranks_agree_*tp-pp-graphs*",
        "test_ranks_agree_*tp-pp-bloom*",
    ],
    "vllm_plugin/test_pool.py": [
        "test_parallel_engines_share_*2-1-False*",
        "test_loads_and_saves_follow_*flags2*",
    ],
    "vllm_plugin/test_rank_failures.py": ["*--no-async-scheduling*"],
    "vllm_plugin/test_runner.py": [
        "test_graphs_match_transformers_*true*",
        "test_graphs_match_transformers_*false*",
    ],
}

# These cases of the double stay in lazy mode. Under torch.compile each traces many graphs.
WIDE_WHEN_COMPILED = {
    "bench_cases.py": ["test_a_report_measures_*", "test_each_probe_*"],
    "drafter_cases.py": ["test_graphs_accept_*DeepSeek*", "test_graphs_accept_*Qwen*", "*warmed*"],
    "doctor_cases.py": ["test_a_sound_machine_passes_*"],
    "engine_cases.py": ["test_graphs_give_*false*", "test_mixed_steps_*true*"],
    "expert_cases.py": ["test_graphs_give_*"],
    "fp8_cases.py": ["test_an_engines_decodes_gather_*"],
    "hybrid_cases.py": ["test_chunks_and_prefix_hits_*Granite*", "test_more_recurrent_layers_*"],
    "kind_cases.py": ["test_graphs_give_*", "test_windowed_layers_*"],
    "layer_cases.py": ["test_fused_layers_give_*"],
    "parallel_cases.py": ["test_two_ranks_run_whole_and_cut_*"],
    "pass_cases.py": ["test_layers_that_share_a_cache_*"],
    "precision_cases.py": ["test_measured_scales_*"],
    "rotary_cases.py": ["test_a_prompt_far_into_the_context_*"],
}


def is_wide(test_id):
    file, _, name = test_id.removeprefix("tests/").partition("::")
    patterns = WIDE.get(file, [])
    if file.startswith("device/on_double/") and os.environ.get("PT_HPU_LAZY_MODE") != "1":
        patterns = WIDE_WHEN_COMPILED.get(file.removeprefix("device/on_double/"), [])
    return any(fnmatchcase(name, pattern) for pattern in patterns)
