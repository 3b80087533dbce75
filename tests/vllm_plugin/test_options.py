"""vLLM's options either work or get a notice."""

import json

import torch

from tests.engines import check_greedy


def test_each_profile_is_a_trace_of_its_own_steps(engine, tiny_model, tmp_path):
    profiler = {
        "profiler": "torch",
        "torch_profiler_dir": str(tmp_path),
        "torch_profiler_use_gzip": False,
        "torch_profiler_with_stack": False,
    }
    with engine(tiny_model(), profiler_config=profiler) as running:
        for prefix, steps in (("first", 2), ("second", 3)):
            check_greedy(running, tiny_model(), [[5, 6]], 1)
            running.llm.start_profile(prefix)
            running.generate([{"prompt_token_ids": [5, 6]}], max_tokens=steps, ignore_eos=True)
            running.llm.stop_profile()
            [trace] = tmp_path.glob(f"{prefix}_rank0.*.json")
            events = json.loads(trace.read_text())["traceEvents"]
            assert sum(event["name"] == "aten::embedding" for event in events) == steps


def test_speculation_keeps_the_threads_and_idle_sampling_options_get_a_notice(
    engine, tiny_model, caplog, request
):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "rejection_sample_method": "block"}
    with engine(tiny_model(), speculative_config=ngram, use_fp64_gumbel=True) as running:
        check_greedy(running, tiny_model(), [[5, 6] * 6], 3)
        assert torch.get_num_threads() == 2
    assert "--use-fp64-gumbel has no effect" in caplog.text
    assert "rejection_sample_method='block' has no effect" in caplog.text
