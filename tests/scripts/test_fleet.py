"""The fleet's table, and one of its rows as `python -m scripts.fleet` runs it."""

import re

import pytest
import torch

from hpu_attn.config.profiles import load_profile
from scripts.fleet import latency
from scripts.fleet.checkpoints import full_config
from scripts.fleet.full_size import plan_full_size
from scripts.fleet.on_double import run_tiny
from scripts.fleet.table import deployments
from scripts.sweep.page import PAGE

ROWS = deployments()
MODELS = {id(row.model): row for row in ROWS.values()}


@pytest.mark.parametrize("row", MODELS.values(), ids=lambda row: row.name)
def test_the_sizes_give_the_published_count_of_parameters(row):
    """Such counts are rounded, and some include a vision tower."""
    from transformers import AutoModel

    text = full_config(row).get_text_config()
    with torch.device("meta"):
        count = AutoModel.from_config(text).num_parameters()
    if not getattr(text, "tie_word_embeddings", False):
        count += text.vocab_size * text.hidden_size
    assert count / 1e9 == pytest.approx(row.model.billions, rel=0.02, abs=0.5)


def test_the_pages_have_every_row_and_the_same_count():
    table = PAGE.read_text().split("<!-- fleet -->")[1].split("<!-- end of fleet -->")[0]
    assert re.findall(r"^\| (\S+) \|", table, re.MULTILINE)[1:] == list(ROWS)
    served = table.count("| Served |")
    count = f"{served} of {len(ROWS)} are served"
    assert count in table
    assert count in " ".join((PAGE.parents[1] / "README.md").read_text().split())


def test_a_deployment_gives_transformers_logprobs_on_the_double():
    outcome = run_tiny(ROWS["Qwen3-Coder-30B-A3B-Instruct"])
    assert outcome.verdict == "served", outcome.detail


def test_plan_finds_room_for_the_longest_sequence_and_no_more_than_a_card_had():
    row = ROWS["Qwen3-30B-A3B-Instruct-2507"]
    outcome = plan_full_size(row)
    assert outcome.verdict == "served", outcome.detail
    assert 131072 <= int(outcome.detail.replace(",", "")) <= row.cache_tokens


@pytest.mark.parametrize("measured", latency.measurements(), ids=lambda measured: measured.name)
def test_a_step_at_batch_1_is_within_35_percent_of_the_cards(measured, request):
    if measured.name == "Qwen3.6-35B-A3B-FP8":
        request.applymarker(pytest.mark.xfail(strict=True, reason="docs/sizing.md has this miss."))
    comparisons = latency.Trial(measured).compare(load_profile("gaudi2"))
    [at_batch_1] = [found for found in comparisons if found.batch == 1]
    assert abs(at_batch_1.error) <= 0.35


def test_the_sizing_page_has_every_measured_latency():
    table = latency.PAGE.read_text().split("<!-- latency -->")[1].split("<!-- end of")[0]
    measured = []
    for row in latency.measurements():
        measured += [*row.step_ms.values(), *row.first_token_s.values()]
    on_page = re.findall(r"\| ([\d.]+) m?s \| [\d.]+ m?s \|", table)
    assert list(map(float, on_page)) == measured
