"""Tensor and pipeline parallelism on the Gaudi device layer, in real worker processes."""

import json
import os
import re
import shutil
from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from habana_frameworks import machine
from habana_frameworks.torch.core import mark_step
from habana_frameworks.torch.distributed.launches import Launches

from hpu_attn.cli.main import main
from hpu_attn.comm.all_reduce import gathered, summed
from hpu_attn.tools.doctor import report, self_check
from tests.device.on_double.engines import check_logprobs, check_mixed_steps
from tests.doubles.stand_in import DEVICE
from tests.engines import greedy
from tests.fp8_oracle import CT, QWEN3_MOE, Checkpoint, Format
from tests.models import assert_greedy, random_prompts, save_tiny_model

FLAGS = {
    "HABANA_VISIBLE_MODULES": "5,3",
    "HPU_ATTN_DECODE_GRAPHS": "2",
    "HPU_ATTN_PROMPT_GRAPHS": "1",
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
    for warm, rank, reported in zip(run.warm, run.ranks, run.reports, strict=True):
        served = Counter(rank["calls"]) - Counter(warm["calls"])
        assert served["replay" if machine.lazy else "compiled_run"] >= COUNT
        assert served["rms_norm"] * 6 == served["rotary_pos_embedding"] * 7 > 0  # in a forward pass
        assert served["capture"] == served["compile"] == 0
        assert reported["counters"]["late_compilations"] == 0
        assert rank["copied_inputs"] == rank["eager_nodes"] == []


def test_two_ranks_run_whole_and_cut_passes_that_were_warmed_up(tmp_path):
    from tests.device.on_double.ranks import MixedWorker, two_ranks_on_double

    flags = {"VLLM_FULL_WARMUP": "true", "VLLM_CONTIGUOUS_PA": "false"}
    if machine.lazy:  # A fork need not import vLLM again.
        flags["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    model = save_tiny_model(tmp_path, num_hidden_layers=3)
    options = {"dtype": "float32", "kv_cache_memory_bytes": 2**18}
    with two_ranks_on_double(model, MixedWorker, flags, **options) as engine:
        check_mixed_steps(engine, model)
        # Each of three layers launches three parts, and one half more.
        assert [*map(tuple, engine.llm.collective_rpc("launches_of_a_cut"))] == [(12, 12)] * 2


def test_no_all_reduce_moves_to_the_start_of_a_compiled_layer(run):
    """Each of the three layers has two, and the second would move into the next layer."""
    assert [rank["fused_all_reduces"] for rank in run.reports] == [6 if machine.lazy else 3] * 2


def test_an_all_reduce_runs_before_memory_is_measured(run):
    for rank in run.ranks:
        assert ("hccl" if machine.lazy else "c10d") + "::allreduce_" in rank["start_up_operators"]


def test_each_rank_has_its_own_recipe_folder_when_it_takes_its_card(run):
    first, second = (rank["recipe_cache"] for rank in run.ranks)
    assert re.fullmatch(r".*/recipes/served-\w{16}/rank0,false,8192", first)
    assert second == first.replace("/rank0,", "/rank1,")


@pytest.mark.parametrize(
    ("mib", "cards", "verdicts"),
    [(64, 8, [False]), (240, 2, [False]), (241, 8, [True]), (64, 1, [])],
)
def test_doctor_fails_where_several_cards_have_little_shared_memory(
    capsys, monkeypatch, mib, cards, verdicts
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=mib * 2**20))
    monkeypatch.setattr(machine, "cards", cards)
    monkeypatch.setattr(report, "_examine_collectives", lambda *_: None, raising=False)
    monkeypatch.setattr(self_check, "self_checks", lambda *_: [])
    assert main(["doctor", "--json"]) == (False in verdicts)
    output = capsys.readouterr().out
    assert [check["ok"] for check in json.loads(output)["checks"]] == verdicts
    assert ("--ipc=host" in output) == (mib <= 240)


def test_engines_share_recipes_only_if_they_serve_the_same(run, tmp_path):
    from vllm import EngineArgs

    from hpu_attn.vllm_plugin.recipes import served_digest
    from hpu_attn.vllm_plugin.translation.config import options_of

    def digest(model=run.model, flags=(), **arguments):
        with patch.dict(os.environ, flags):
            arguments = {"max_model_len": 64, "skip_tokenizer_init": True} | arguments
            config = EngineArgs(model, **arguments).create_engine_config()
        return served_digest(config, options_of(config, DEVICE))

    different = [
        digest(),
        digest(save_tiny_model(tmp_path)),
        digest(max_model_len=32),
        digest(max_num_seqs=3),
        digest(tensor_parallel_size=2),
        digest(flags={"VLLM_DECODE_BS_BUCKET_MAX": "2"}),
    ]
    assert len(set(different)) == len(different)
    assert digest(flags={"VLLM_SKIP_WARMUP": "true"}, served_model_name="other") == different[0]


@pytest.fixture
def group():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_graph_holds_collectives(group, monkeypatch):
    partial, total = torch.ones(1, 2), torch.zeros(1, 2)

    def program():
        total.copy_(gathered(summed(partial * 1, group) + 1, group, 1, -1))

    replay = DEVICE.graphs.capture(program)
    partial.fill_(7)
    replay()
    assert total.tolist() == [[8, 8]]
    if machine.lazy:
        monkeypatch.setattr(machine, "lazy_collectives", False)
        with pytest.raises(RuntimeError, match="PT_HPU_ENABLE_LAZY_COLLECTIVES"):
            DEVICE.graphs.capture(program)


if machine.lazy:
    # A fork need not import vLLM again. Without warm-up, only the shapes in use are captured.
    FORKED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_SKIP_WARMUP": "true"}
    SMALL = {"dtype": "float32", "kv_cache_memory_bytes": 2**18}
    # vllm-gaudi has the same for a dense layer in bfloat16, and more where it reduces a view.
    LAUNCHES = ["recipe allreduce recipe allreduce"]

    def test_the_double_refuses_what_is_not_known_to_run(group):
        ones = torch.ones(2)
        with pytest.raises(RuntimeError, match="functional collectives"):
            torch.ops._c10d_functional.all_gather_into_tensor(ones, 1, group.group_name)
        with pytest.raises(RuntimeError, match="needs a mark_step before it"):
            dist.all_reduce(ones)
        mark_step()
        with Launches(), pytest.raises(RuntimeError, match="needs a mark_step after mul"):
            dist.all_reduce(ones * 2)
        with Launches(), pytest.raises(RuntimeError, match="a tensor that nothing wrote"):
            DEVICE.graphs.capture(lambda: summed(torch.empty(2), group))

    def test_the_double_counts_a_view_or_a_copy_beside_a_collective(group):
        ones = torch.ones(2)
        with torch.inference_mode(), Launches() as seen:
            summed((ones * 2).view(2), group)
            summed(ones.clone(), group).clone()
        with_view = ["recipe", "recipe", "recipe", "allreduce"]
        assert seen.launched == [*with_view, "recipe", "allreduce", "recipe"]
        assert seen.beside_collectives == [
            "view before allreduce",
            "clone before allreduce",
            "clone after a collective",
        ]

    @pytest.mark.parametrize(
        ("form", "changes", "arguments"),
        [
            (Format(CT, "tensor", "static"), {}, {}),
            (
                Format("fp8", "block", block=(16, 16)),
                QWEN3_MOE | {"expert_ranks": 1},
                {"enable_expert_parallel": True},
            ),
        ],
        ids=["dense", "experts"],
    )
    def test_an_fp8_layer_launches_only_its_all_reduces_and_the_work_between(
        tmp_path, form, changes, arguments
    ):
        from tests.device.on_double.ranks import CountingWorker, two_ranks_on_double

        saved = Checkpoint(tmp_path, form, maximum=240, ranks=2, num_hidden_layers=3, **changes)
        arguments = SMALL | arguments
        with two_ranks_on_double(saved.folder, CountingWorker, FORKED, **arguments) as engine:
            saved.check(engine, random_prompts([9]), count=3)
            for seen in engine.llm.collective_rpc("launches"):
                assert seen["of_layers"] == LAUNCHES
                assert seen["beside_collectives"] == []

    def test_ranks_stay_in_step_while_their_graphs_give_way(tmp_path):
        from tests.device.on_double.ranks import TightWorker, two_ranks_on_double

        model = save_tiny_model(tmp_path)
        with two_ranks_on_double(model, TightWorker, FORKED, **SMALL) as engine:
            check_logprobs(engine, model, random_prompts([3]))
            engine.llm.collective_rpc("allow_no_more_graph_memory")
            for seed, lengths in enumerate(([40], [20, 30], [40] * 4, [3])):
                check_logprobs(engine, model, random_prompts(lengths, seed=seed), count=8)
            first, second = engine.llm.collective_rpc("displaced")
        assert first == second != []

    def test_pipeline_stages_of_tensor_ranks_give_the_tokens_of_transformers(tmp_path):
        from tests.device.on_double.ranks import CountingWorker, two_ranks_on_double

        model = save_tiny_model(tmp_path, num_hidden_layers=6)
        arguments = SMALL | {"pipeline_parallel_size": 2}
        with two_ranks_on_double(model, CountingWorker, FORKED, **arguments) as engine:
            assert_greedy(model, PROMPTS[:2], greedy(engine, PROMPTS[:2], 4), 4)
            first, _, last, _ = ranks = engine.llm.collective_rpc("launches")
        assert first["kinds"] == ["allreduce", "recipe", "send"]
        assert last["kinds"] == ["allgather", "allreduce", "recipe", "recv"]
        for seen in ranks:
            assert seen["of_layers"] == LAUNCHES
            assert seen["beside_collectives"] == []

    def test_the_double_walks_through_a_submodules_output_as_the_runtime_does():
        """A pipeline stage gives these. The bodies of the served models skip torch's hooks."""
        from vllm.sequence import IntermediateTensors

        with pytest.raises(RuntimeError, match="for ever"):
            torch.nn.Sequential(torch.nn.Identity())(IntermediateTensors({}))
