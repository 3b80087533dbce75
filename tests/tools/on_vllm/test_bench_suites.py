"""The benchmark suites that need vLLM. They assert counts, never times."""

from dataclasses import replace

import pytest

from hpu_attn.device.registry import device_for
from hpu_attn.tools.bench import serving
from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.placement import TRACES, placement, replayed
from tests.models import GPT2, save_tiny_model

QUICK = Harness(device_for("cpu"), repeats=1, quick=True, model=GPT2)


def test_placement_keeps_the_span_short_on_vllms_block_manager():
    for row in placement(replace(QUICK, quick=False)):
        trace, caching = row.case["trace"], row.case["prefix_caching"]
        assert row.figures["span"] <= 1.1 < row.figures["span_unplaced"]
        assert (row.case["preemptions"] > 0) == (trace == "preemption")
        assert row.figures["copies_per_new_block"] <= (1.5 if caching else 0.3)


def test_few_copies_at_low_load_are_not_one_seeds_luck():
    seed = 4  # Of the first eight, it takes the most copies.
    figures = replayed("", replace(TRACES["low load"], seed=seed), caching=True).figures
    assert figures["span"] <= 1.1
    assert figures["copies_per_new_block"] <= 1.5


@pytest.fixture
def _in_this_process(monkeypatch):
    monkeypatch.setattr(serving, "_apart", lambda function, *arguments: function(*arguments))
    monkeypatch.setenv("HPU_ATTN_DEVICE", "cpu")
    yield
    from vllm.distributed import cleanup_dist_env_and_memory

    cleanup_dist_env_and_memory()  # A later model with experts needs other process groups.


@pytest.mark.usefixtures("_in_this_process")
def test_the_serving_suite_runs(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.save_pretrained(tmp_path)
    model = save_tiny_model(tmp_path, vocab_size=len(tokenizer), max_position_embeddings=512)
    baseline, *ours = serving.serving(replace(QUICK, model=model))
    assert [set(row.ms) for row in ours] == [{"first_token", "inter_token"}] * 3
    assert baseline.case["engine"] == "transformers"
    assert [row.case["kernel"] for row in ours] == ["portable", "portable", "fused"]
    assert [row.figures["sliced_share"] for row in ours[:2]] == [0, 1]


@pytest.mark.usefixtures("_in_this_process")
def test_an_fp8_cache_raises_a_real_models_perplexity_by_less_than_a_fifth():
    bfloat16, fp8 = (row.figures["perplexity"] for row in serving.perplexity(QUICK))
    assert 1 < bfloat16 < 100
    assert bfloat16 != fp8 < 1.2 * bfloat16
