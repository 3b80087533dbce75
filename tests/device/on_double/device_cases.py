"""HpuDevice, in whichever mode the runtime was loaded."""

import json
import math

import pytest
import torch
import torch.distributed as dist
from habana_frameworks import machine
from habana_frameworks.torch import hpu

from hpu_attn import KVCache, PagedAttention
from hpu_attn.cache.layout import FP8
from hpu_attn.cache.moves import copy_blocks
from hpu_attn.cli.main import main
from hpu_attn.comm.all_reduce import all_reduce
from hpu_attn.device.registry import profile_for
from tests.doubles.stand_in import DEVICE
from tests.scenes import FLOATS, Scene


@pytest.fixture
def no_card_yet(monkeypatch):
    monkeypatch.setattr(machine, "module_id", None)
    monkeypatch.setenv("HLS_MODULE_ID", "")
    monkeypatch.delenv("HLS_MODULE_ID")


@pytest.mark.parametrize("generation", [1, 2, 3])
def test_the_generation_is_found_without_taking_a_card(monkeypatch, no_card_yet, generation):
    monkeypatch.setattr(machine, "generation", generation)
    assert profile_for(DEVICE).name == f"gaudi{generation}"
    assert not hpu.is_initialized()


@pytest.mark.parametrize(
    ("fact", "value", "message"), [("cards", 0, "finds no Gaudi"), ("generation", 4, "no profile")]
)
def test_a_missing_or_unknown_card_is_named(monkeypatch, fact, value, message):
    monkeypatch.setattr(machine, fact, value)
    with pytest.raises(ValueError, match=message):
        DEVICE.profile_name()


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
    DEVICE.select(rank)
    assert machine.module_id == taken


@pytest.mark.parametrize(
    ("listed", "message"),
    [("4", "names no card"), ("all,all", "names no card"), ("4,0", "cannot take a Gaudi")],
)
def test_a_card_that_cannot_be_had_is_named(monkeypatch, no_card_yet, listed, message):
    monkeypatch.setattr(machine, "busy", {0})
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", listed)
    with pytest.raises(ValueError, match=message):
        DEVICE.select(1)


def test_each_mode_has_only_its_own_kind_of_graph():
    before = machine.calls["mark_step"]
    DEVICE.end_step()
    assert machine.calls["mark_step"] - before == machine.lazy
    assert hasattr(hpu, "HPUGraph") == machine.lazy
    assert ("hpu_backend" in torch.compiler.list_backends()) != machine.lazy


def test_the_peak_counts_what_a_program_frees_again():
    assert DEVICE.peak_memory(lambda: torch.empty(2**20, dtype=torch.uint8)) == 2**20
    usable = DEVICE.usable_memory(lambda: torch.empty(2**20), 0.5, least=1)
    assert usable == (DEVICE.memory().free - 4 * 2**20) // 2


def test_more_graphs_than_dynamo_allows_by_default_are_all_compiled_once():
    source, outputs = torch.ones(1), [torch.zeros(n) for n in range(1, 11)]
    replays = [DEVICE.capture(lambda out=out: out.copy_(source * 2)) for out in outputs]
    compiled, runs = DEVICE.compilations(), machine.calls["replay"] + machine.calls["compiled_run"]
    source.fill_(3)
    for replay in replays:
        replay()
        with torch.inference_mode():
            replay()
    assert torch.cat(outputs).tolist() == [6] * 55
    assert machine.calls["replay"] + machine.calls["compiled_run"] == runs + 20
    assert DEVICE.compilations() == compiled


def test_a_changed_scalar_is_frozen_or_counted_as_a_compilation():
    state, output = {"factor": 2}, torch.ones(1)
    replay = DEVICE.capture(lambda: output.fill_(state["factor"]))
    before, state["factor"] = DEVICE.compilations(), 5
    replay()
    assert (output.item(), DEVICE.compilations() > before) == (
        (2, False) if machine.lazy else (5, True)
    )


def test_a_program_that_cannot_be_a_graph_is_refused():
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match=r"on the host|[Dd]ata-dependent"):
        DEVICE.capture(lambda: x.add_(1) if x > 0 else None)


@pytest.fixture
def group():
    dist.init_process_group(DEVICE.dist_backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_graph_holds_a_collective(group, monkeypatch):
    partial, total = torch.ones(2), torch.zeros(2)
    replay = DEVICE.capture(lambda: all_reduce(partial, group, out=total))
    partial.fill_(7)
    replay()
    assert total.tolist() == [7, 7]
    if machine.lazy:
        monkeypatch.setattr(machine, "lazy_collectives", False)
        with pytest.raises(RuntimeError, match="PT_HPU_ENABLE_LAZY_COLLECTIVES"):
            DEVICE.capture(lambda: all_reduce(partial, group, out=total))


if not machine.lazy:

    def test_a_compiler_that_is_switched_off_is_reported():
        with (
            torch._dynamo.config.patch(disable=True),
            pytest.raises(ValueError, match="is switched"),
        ):
            DEVICE.capture(torch.ones(1).zero_)

    def test_the_double_sees_the_cache_copy_and_the_cut_that_our_programs_avoid(monkeypatch):
        monkeypatch.setattr(machine, "copied_inputs", [])
        monkeypatch.setattr(machine, "eager_nodes", [])
        stored, rows = torch.ones(4, 2), torch.tensor([1])
        DEVICE.capture(lambda: stored.index_copy_(0, rows, stored[:1] * math.nan))
        assert (machine.copied_inputs, machine.eager_nodes) == ([(4, 2)], ["aten.mul.Tensor"])


def test_blocks_swap_in_a_graph_without_a_copy_of_the_cache():
    scene = Scene([8])
    cache, run = scene.fill(KVCache(scene.layout())), torch.zeros(4, dtype=torch.int64)
    replay = DEVICE.capture(lambda: copy_blocks(cache, run))
    first, second = scene.tables[0]
    run.copy_(torch.tensor([first, second, second, first]))
    replay()
    scene.tables[0].reverse()
    scene.check(scene.run(scene.attention(), cache))
    assert not machine.copied_inputs


@pytest.mark.parametrize("stored", [torch.bfloat16, FP8])
@pytest.mark.parametrize("in_graph", [False, True])
def test_logits_are_not_rounded_to_bfloat16(stored, in_graph):
    generator = torch.Generator().manual_seed(0)
    left = (torch.randn(3, 2, 4, 64, generator=generator) * 50).bfloat16()
    right = torch.randn(3, 8, 2, 64, generator=generator).to(stored).permute(0, 2, 3, 1)
    output = torch.zeros(3, 2, 4, 8)

    def program():
        output.copy_(DEVICE.product(left, right, torch.bfloat16))

    (DEVICE.capture(program) if in_graph else program)()
    # Rounding would err by up to 2.
    torch.testing.assert_close(output.double(), left.double() @ right.double(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("options", "fused"),
    [({}, True), ({"sliding_window": 5}, True), ({"logit_softcap": 5.0}, False)],
)
def test_prompts_go_through_fused_sdpa_where_it_suffices(path, dtype, options, fused):
    scene = Scene([20, 7, 33, 9], [20, 1, 6, 2], dtype=dtype, shared_blocks=1, options=options)
    before = machine.calls["sdpa"]
    scene.check(scene.output(stale=(math.nan, math.inf)))
    assert (machine.calls["sdpa"] > before) == fused


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["queries", "keys", "values"])
def test_a_bad_number_in_a_prompt_reaches_only_the_queries_that_see_it(dtype, poison, where):
    scene = Scene([9, 10, 7], [9, 10, 4], dtype=dtype)
    clean = scene.output()
    getattr(scene, where)[1][6, 0, 3] = poison
    output = scene.output()
    spoilt = torch.zeros(23, dtype=torch.bool)
    spoilt[15 : 16 if where == "queries" else 19] = True
    assert torch.equal(output[~spoilt], clean[~spoilt])
    assert output[spoilt, 0].isnan().all()


def test_an_fp8_cache_gives_the_attention_of_its_rounded_content(path):
    scene = Scene([20, 7, 33], [20, 1, 6], dtype=torch.bfloat16)
    layout = scene.layout(dtype=FP8)
    cache = scene.fill(KVCache(layout, key_scale=0.5, value_scale=0.25))
    scene.keys = [(key / 0.5).to(FP8).float() * 0.5 for key in scene.keys]
    scene.values = [(value / 0.25).to(FP8).float() * 0.25 for value in scene.values]
    scene.check(scene.run(PagedAttention(layout, scene.heads), cache))


def test_attention_warms_up_into_graphs_by_default(monkeypatch):
    monkeypatch.setenv("HPU_ATTN_DECODE_GRAPHS", "2")
    monkeypatch.setenv("HPU_ATTN_PROMPT_GRAPHS", "1")
    scene = Scene([20, 5, 33], [1, 5, 1], dtype=torch.bfloat16, shared_blocks=1)
    attention, cache = scene.attention(), KVCache(scene.layout())
    summary = attention.warm_up(cache, max_num_seqs=4, max_model_len=40, max_num_batched_tokens=8)
    assert summary.captured == summary.warmed > 0
    scene.check(scene.run(attention, scene.fill(cache)))
    assert attention.late_compilations == 0
    assert not machine.eager_nodes


@pytest.mark.parametrize("fallen", [{}, {"aten::sort": 2}] if machine.lazy else [{}])
def test_doctor_checks_the_card(capsys, monkeypatch, fallen):
    monkeypatch.setattr(machine, "host_fallbacks", fallen)
    assert main(["doctor", "--json"]) == bool(fallen)
    report = json.loads(capsys.readouterr().out)
    failed = [check["name"] for check in report["checks"] if not check["ok"]]
    assert failed == ["host fallbacks"] * len(fallen)
    assert report["profile"]["name"] == "gaudi2"
    assert report["device"]["graph_backend"] == ("HPUGraph" if machine.lazy else "torch.compile")
    assert report["settings"]["PT_HPU_RECIPE_CACHE_CONFIG"]["source"] == "hpu_attn"
