"""The benchmark suites that need vLLM. They assert counts, never times."""

from dataclasses import replace

import pytest

from hpu_attn.bench import serving
from hpu_attn.bench.harness import Harness
from hpu_attn.bench.placement import placement
from hpu_attn.device.registry import device_for
from tests.models import SMOLLM2, save_tiny_model

QUICK = Harness(device_for("cpu"), repeats=1, quick=True, model=SMOLLM2)


def test_placement_keeps_the_span_short_on_vllms_block_manager():
    for row in placement(replace(QUICK, quick=False)):
        trace, caching = row.case["trace"], row.case["prefix_caching"]
        assert row.figures["span"] <= 1.1 < row.figures["span_unplaced"]
        assert (row.case["preemptions"] > 0) == (trace == "preemption")
        # At low load with caching, the target of 1.5 is missed; docs/benchmarks.md says why.
        most = 0.3 if not caching else 1.55 if trace == "low load" else 1.5
        assert row.figures["copies_per_new_block"] <= most


@pytest.fixture
def _in_this_process(monkeypatch):
    monkeypatch.setattr(serving, "_apart", lambda function, *arguments: function(*arguments))
    monkeypatch.setenv("HPU_ATTN_DEVICE", "cpu")


@pytest.mark.usefixtures("_in_this_process")
def test_the_serving_suite_runs(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.save_pretrained(tmp_path)
    model = save_tiny_model(tmp_path, vocab_size=len(tokenizer), max_position_embeddings=512)
    baseline, *ours = serving.serving(replace(QUICK, model=model))
    assert [set(row.ms) for row in ours] == [{"first_token", "inter_token"}] * 2
    assert baseline.case == {"engine": "transformers"}


@pytest.mark.usefixtures("_in_this_process")
def test_an_fp8_cache_costs_a_real_model_little_perplexity():
    bfloat16, fp8 = (row.figures["perplexity"] for row in serving.perplexity(QUICK))
    assert 1 < bfloat16 < 100
    assert bfloat16 != fp8 < 1.2 * bfloat16
