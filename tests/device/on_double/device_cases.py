"""HpuDevice, in whichever mode the runtime was loaded."""

import math

import numpy as np
import pytest
import torch
from habana_frameworks import machine
from habana_frameworks.torch import hpu
from habana_frameworks.torch.internal import bridge_config

from hpu_attn import KVCache
from hpu_attn.config.settings import Settings
from hpu_attn.device.graphs.static_inputs import StaticInputs
from hpu_attn.device.hpu_graphs import CompiledGraphs
from hpu_attn.device.registry import profile_for
from hpu_attn.pool.staging import Staging
from tests.doubles.stand_in import DEVICE
from tests.scenes import Scene


@pytest.fixture
def no_card_yet(monkeypatch):
    monkeypatch.setattr(machine, "module_id", None)
    monkeypatch.setenv("HLS_MODULE_ID", "")
    monkeypatch.delenv("HLS_MODULE_ID")


@pytest.mark.parametrize("generation", [1, 2, 3])
def test_the_generation_is_found_without_taking_a_card(monkeypatch, no_card_yet, generation):
    monkeypatch.setattr(machine, "generation", generation)
    assert profile_for(DEVICE, Settings()).name == f"gaudi{generation}"
    assert not hpu.is_initialized()


@pytest.mark.parametrize(
    ("fact", "value", "message"), [("cards", 0, "finds no Gaudi"), ("generation", 4, "no profile")]
)
def test_a_missing_or_unknown_card_is_named(monkeypatch, fact, value, message):
    monkeypatch.setattr(machine, fact, value)
    with pytest.raises(ValueError, match=message):
        DEVICE.runtime.profile_name()


@pytest.mark.parametrize(
    ("listed", "cards", "rank", "taken"), [("4,6", 8, 1, 6), (None, 8, 0, 1), (None, 2, 1, 1)]
)
def test_a_rank_takes_its_listed_card_or_a_free_one(
    monkeypatch, no_card_yet, listed, cards, rank, taken
):
    monkeypatch.setattr(machine, "busy", {0})
    monkeypatch.setattr(machine, "cards", cards)
    if listed:
        monkeypatch.setenv("HABANA_VISIBLE_MODULES", listed)
    DEVICE.runtime.select(rank)
    assert machine.module_id == taken


@pytest.mark.parametrize(
    ("listed", "message"),
    [("4", "names no card"), ("all,all", "names no card"), ("4,0", "cannot take a Gaudi")],
)
def test_a_card_that_cannot_be_had_is_named(monkeypatch, no_card_yet, listed, message):
    monkeypatch.setattr(machine, "busy", {0})
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", listed)
    with pytest.raises(ValueError, match=message):
        DEVICE.runtime.select(1)


def test_each_mode_has_only_its_own_kind_of_graph():
    before = machine.calls["mark_step"]
    DEVICE.runtime.launch()
    assert machine.calls["mark_step"] - before == machine.lazy
    assert hasattr(hpu, "HPUGraph") == machine.lazy
    assert ("hpu_backend" in torch.compiler.list_backends()) != machine.lazy


def test_a_download_gives_the_numbers_from_before_the_work_that_follows_it():
    live = torch.arange(4.0)
    unprotected = DEVICE.runtime.to_host([live], copy=False)
    wait = DEVICE.runtime.download([live, live[:2]])
    live.add_(10)
    assert [x.tolist() for x in wait()] == [[0, 1, 2, 3], [0, 1]]
    assert unprotected()[0].tolist() == [10, 11, 12, 13]  # So the double's copies are late.


def test_the_double_refuses_an_array_that_is_refilled_during_its_upload():
    array = np.zeros(3)
    StaticInputs(array, DEVICE.torch_device).load(array)
    array += 1
    with pytest.raises(RuntimeError, match="upload was in flight"):
        DEVICE.runtime.synchronize()


def test_the_pool_reads_a_block_as_it_was_before_the_next_step_reused_it():
    scene = Scene([8])
    cache = scene.fill(KVCache(scene.layout()))
    block = scene.tables[0][0]
    launches = machine.calls["mark_step"]
    wait = Staging([cache]).read([block] * 3)
    assert machine.calls["mark_step"] - launches == (3 + 1) * machine.lazy  # a recipe for each run
    cache.key.zero_()
    staged = wait()[0]
    assert torch.equal(staged[0, 0], scene.keys[0][: cache.layout.block_size])


def test_the_peak_counts_what_a_program_frees_again():
    assert DEVICE.memory.peak(lambda: torch.empty(2**20, dtype=torch.uint8)) == 2**20
    usable = DEVICE.memory.usable(lambda: torch.empty(2**20), 0.5, least=1)
    assert usable == (DEVICE.memory.state().free - 4 * 2**20) // 2


def test_a_workspace_that_the_runtime_keeps_is_subtracted_once(monkeypatch):
    def step():
        monkeypatch.setattr(machine, "bytes_in_use", machine.bytes_in_use + 2**22)
        torch.empty(2**20)

    free = DEVICE.memory.state().free
    assert DEVICE.memory.usable(step, 1, least=1) == free - 2**22


def test_more_graphs_than_dynamo_allows_by_default_are_all_compiled_once():
    source, outputs = torch.ones(1), [torch.zeros(n) for n in range(1, 11)]
    replays = [DEVICE.graphs.capture(lambda out=out: out.copy_(source * 2)) for out in outputs]
    compiled, runs = (
        DEVICE.graphs.compilations(),
        machine.calls["replay"] + machine.calls["compiled_run"],
    )
    source.fill_(3)
    for replay in replays:
        replay()
        with torch.inference_mode():
            replay()
    assert torch.cat(outputs).tolist() == [6] * 55
    assert machine.calls["replay"] + machine.calls["compiled_run"] == runs + 20
    assert DEVICE.graphs.compilations() == compiled


def test_a_changed_scalar_is_frozen_or_counted_as_a_compilation():
    state, output = {"factor": 2}, torch.ones(1)
    replay = DEVICE.graphs.capture(lambda: output.fill_(state["factor"]))
    before, state["factor"] = DEVICE.graphs.compilations(), 5
    replay()
    assert (output.item(), DEVICE.graphs.compilations() > before) == (
        (2, False) if machine.lazy else (5, True)
    )


def test_a_program_that_cannot_be_a_graph_is_refused():
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match=r"on the host|[Dd]ata-dependent"):
        DEVICE.graphs.capture(lambda: x.add_(1) if x > 0 else None)


if not machine.lazy:

    def test_an_eager_operator_of_a_new_shape_is_no_compilation():
        before = DEVICE.graphs.compilations()
        torch.ones(7, 11).exp()
        assert DEVICE.graphs.compilations() == before

    def test_a_compiler_that_is_switched_off_is_reported():
        with (
            torch._dynamo.config.patch(disable=True),
            pytest.raises(ValueError, match="is switched"),
        ):
            DEVICE.graphs.capture(torch.ones(1).zero_)

    def test_the_double_sees_the_cache_copy_and_the_cut_that_our_programs_avoid(monkeypatch):
        monkeypatch.setattr(machine, "copied_inputs", [])
        monkeypatch.setattr(machine, "eager_nodes", [])
        stored, rows = torch.ones(4, 2), torch.tensor([1])
        program = torch.compile(
            lambda: stored.index_copy_(0, rows, stored[:1] * math.nan), backend="hpu_backend"
        )
        program()
        assert (machine.copied_inputs, machine.eager_nodes) == ([(4, 2)], ["aten.mul.Tensor"])

    class WritesThrice(torch.nn.Module):
        def forward(self, stored, row, value):
            for offset in range(3):
                stored.index_copy_(0, row + offset, value)
                value = stored.sum(0, keepdim=True) + 1
            return value

    def test_the_double_loses_later_writes_into_one_tensor_and_our_regions_do_not(monkeypatch):
        module, row, value = WritesThrice(), torch.tensor([0]), torch.ones(1)
        plain, in_region = torch.zeros(3), torch.zeros(3)
        monkeypatch.setattr(machine, "copied_inputs", [])
        torch.compile(module, backend="hpu_backend")(plain, row, value)
        assert plain.tolist() == [1, 0, 0]

        machine.copied_inputs.clear()
        CompiledGraphs(DEVICE.runtime).compile_regions([module])
        assert module(in_region, row, value).tolist() == [8]
        assert in_region.tolist() == [1, 2, 4]
        assert not machine.copied_inputs


def test_blocks_swap_in_a_graph_without_a_copy_of_the_cache():
    scene = Scene([8])
    cache, run = scene.fill(KVCache(scene.layout())), torch.zeros(4, dtype=torch.int64)
    replay = DEVICE.graphs.capture(lambda: cache.move(run))
    first, second = scene.tables[0]
    run.copy_(torch.tensor([first, second, second, first]))
    replay()
    scene.tables[0].reverse()
    scene.check(scene.run(scene.attention(), cache))
    assert not machine.copied_inputs


def test_attention_warms_up_into_graphs_by_default(monkeypatch):
    monkeypatch.setenv("HPU_ATTN_EXACT_LOGITS", "true")
    monkeypatch.setenv("HPU_ATTN_DECODE_GRAPHS", "2")
    monkeypatch.setenv("HPU_ATTN_PROMPT_GRAPHS", "1")
    scene = Scene([20, 5, 33], [1, 5, 1], dtype=torch.bfloat16, shared_blocks=1)
    attention, cache = scene.attention(), KVCache(scene.layout())
    before = machine.calls.copy()
    summary = attention.warm_up(cache, max_num_seqs=4, max_model_len=40, max_num_batched_tokens=8)
    assert summary.captured == summary.warmed > 0
    warming = machine.calls - before
    assert warming["replay"] == warming["compiled_run"] == 0  # They are compiled, not run.
    scene.check(scene.run(attention, scene.fill(cache)))
    assert attention.late_compilations == 0
    assert not machine.eager_nodes


def test_the_memory_budget_stops_only_graphs_that_hold_memory(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_GRAPH_RESERVED_MEM", "0")
    monkeypatch.setenv("VLLM_CONTIGUOUS_PA", "false")
    monkeypatch.setenv("HPU_ATTN_DECODE_GRAPHS", "1")
    monkeypatch.setenv("HPU_ATTN_PROMPT_GRAPHS", "1")
    scene, before = Scene([9]), machine.calls.copy()
    summary = scene.attention().warm_up(KVCache(scene.layout()), max_num_seqs=1, max_model_len=12)
    made = machine.calls - before
    assert summary.captured == made["capture"] + made["compile"] == (0 if machine.lazy else 2)
    assert ("run without a graph" in caplog.text) == machine.lazy


def test_an_error_in_warm_up_leaves_the_card_running():
    with pytest.raises(ZeroDivisionError), DEVICE.graphs.compiling_only():
        _ = 1 / 0
    assert not bridge_config.get_pt_compile_only_mode()
