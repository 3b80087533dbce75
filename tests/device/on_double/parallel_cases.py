"""Tensor parallelism on the Gaudi device layer, in two real worker processes."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from habana_frameworks import machine

from hpu_attn.cli.main import main
from hpu_attn.doctor import self_check
from tests.engines import greedy
from tests.models import assert_greedy, random_prompts, save_tiny_model

FLAGS = {
    "HABANA_VISIBLE_MODULES": "5,3",
    "HPU_ATTN_DECODE_GRAPHS": "2",
    "HPU_ATTN_PROMPT_GRAPHS": "1",
    "PT_HPU_RECIPE_CACHE_CONFIG": "/recipes,true,64",
    "VLLM_FULL_WARMUP": "true",
}
PROMPTS, COUNT = random_prompts([1, 9, 30, 23], shared=17), 12


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One engine serves every case, since its workers are slow to start."""
    from tests.device.on_double.ranks import WatchedWorker, two_ranks_on_double

    model = save_tiny_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=3)
    options = {"dtype": "float32", "num_gpu_blocks_override": 24}
    if not machine.lazy:  # The profiling run would compile two more shapes.
        options["kv_cache_memory_bytes"] = 2**18
    with two_ranks_on_double(model, WatchedWorker, FLAGS, **options) as engine:
        warm = engine.llm.collective_rpc("seen")
        tokens = greedy(engine, PROMPTS, COUNT)
        ranks, reports = engine.llm.collective_rpc("seen"), engine.reports()
    return SimpleNamespace(model=model, tokens=tokens, warm=warm, ranks=ranks, reports=reports)


def test_two_ranks_give_the_tokens_of_transformers(run):
    assert_greedy(run.model, PROMPTS, run.tokens, COUNT)
    assert [rank["module_id"] for rank in run.ranks] == [5, 3]


def test_each_rank_serves_from_whole_graphs_and_compiles_nothing_late(run):
    for warm, rank, report in zip(run.warm, run.ranks, run.reports, strict=True):
        served = Counter(rank["calls"]) - Counter(warm["calls"])
        assert served["replay" if machine.lazy else "compiled_run"] >= COUNT
        assert served["rms_norm"] * 6 == served["rotary_pos_embedding"] * 7 > 0  # in a forward pass
        assert served["capture"] == served["compile"] == 0
        assert report["counters"]["late_compilations"] == 0
        assert rank["copied_inputs"] == rank["eager_nodes"] == []


def test_no_all_reduce_moves_to_the_start_of_a_compiled_layer(run):
    """Each of the three layers has two, and the second would move into the next layer."""
    assert [report["fused_all_reduces"] for report in run.reports] == [6 if machine.lazy else 3] * 2


def test_an_all_reduce_runs_before_memory_is_measured(run):
    for rank in run.ranks:
        assert "_c10d_functional::all_reduce" in rank["start_up_operators"]


def test_each_rank_has_its_own_recipe_folder_when_it_takes_its_card(run):
    folders = [rank["recipe_cache"] for rank in run.ranks]
    assert folders == ["/recipes/rank0,true,64", "/recipes/rank1,true,64"]


@pytest.mark.parametrize(
    ("mib", "cards", "verdicts"),
    [(64, 8, [False]), (240, 2, [False]), (241, 8, [True]), (64, 1, [])],
)
def test_doctor_fails_where_several_cards_have_little_shared_memory(
    capsys, monkeypatch, mib, cards, verdicts
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=mib * 2**20))
    monkeypatch.setattr(machine, "cards", cards)
    monkeypatch.setattr(self_check, "self_checks", lambda *_: [])
    assert main(["doctor", "--json"]) == (False in verdicts)
    output = capsys.readouterr().out
    assert [check["ok"] for check in json.loads(output)["checks"]] == verdicts
    assert ("--ipc=host" in output) == (mib <= 240)
