"""The drop-in keeps its host's fused softmax, or says why it does not."""

import logging
import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from habana_frameworks import machine
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_attn.compat import flat_pa, level
from tests.device.on_double.attention_cases import host_call
from tests.device.on_double.checks import check_operators
from tests.device.on_double.programs_cases import drop_in
from tests.doubles.stand_in import DEVICE
from tests.scenes import Scene, scenes

OPERATOR = "block_softmax_adjustment"


@pytest.fixture(autouse=True)
def host(monkeypatch):
    """The options of a host on a Gaudi 3."""
    options = SimpleNamespace(fused_block_softmax_adjustment=True)
    runtime = SimpleNamespace(get_config=lambda: options)
    monkeypatch.setitem(sys.modules, "vllm_gaudi.extension.runtime", runtime)
    level.warn_once.cache_clear()
    return options


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(level.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(level.logger, "propagate", False)
    caplog.set_level(logging.INFO, level.logger.name)
    return caplog


@pytest.mark.parametrize("where", ["queries", "keys"])
@settings(max_examples=15)
@given(scene=scenes([torch.bfloat16], min_sequences=2, shared=False), data=st.data())
def test_the_operator_gives_right_results_and_a_nan_stays_in_its_request(path, where, scene, data):
    scene = replace(scene, query_lens=None, options={})
    before = machine.calls[OPERATOR]
    clean = flat_pa(**host_call(scene, path))
    assert machine.calls[OPERATOR] == before + 1
    torch.testing.assert_close(clean.double(), scene.expected(), atol=0.1, rtol=0)
    victim = data.draw(st.integers(0, len(clean) - 1))
    getattr(scene, where)[victim][-1, 0, 0] = math.nan
    output = flat_pa(**host_call(scene, path, stale=(math.nan, 3e38)))
    others = torch.arange(len(clean)) != victim
    assert torch.equal(output[others], clean[others])
    assert output[victim, 0].isnan().all()


def test_the_operator_runs_in_the_hosts_graphs_with_hidden_blocks_and_padded_rows(path, log):
    scene = Scene([40, 7, 33], dtype=torch.bfloat16, options={"sliding_window": 9})
    call = host_call(scene, path, padded_rows=1)
    output = torch.ones(4, scene.heads, scene.head_size, dtype=torch.bfloat16)

    def program():
        output.copy_(flat_pa(**call))

    replay = DEVICE.graphs.capture(program)
    before = machine.calls[OPERATOR]
    replay()
    assert machine.calls[OPERATOR] == before + 1
    torch.testing.assert_close(output[:3].double(), scene.expected(), atol=0.03, rtol=0)
    assert output[3].eq(0).all()
    assert not log.records


def test_the_program_with_the_operator_holds_only_what_a_card_runs():
    def without_sinks(device):
        program = drop_in(device)
        program.keywords["sinks"] = None
        return program

    check_operators(without_sinks)


@pytest.mark.parametrize(
    ("flags", "dtype", "options", "cause"),
    [
        ({"HPU_ATTN_EXACT_LOGITS": "true"}, torch.bfloat16, {}, "at the exact level"),
        ({}, torch.float32, {}, "not in bfloat16"),
        ({}, torch.bfloat16, {"sinks": torch.ones(4)}, "has sinks"),
    ],
)
def test_doing_without_the_operator_is_logged_once_with_its_cost(
    monkeypatch, log, flags, dtype, options, cause
):
    for flag in flags.items():
        monkeypatch.setenv(*flag)
    scene = Scene([20, 7], dtype=dtype, options=options)
    before = machine.calls[OPERATOR]
    for _ in range(2):
        output = flat_pa(**host_call(scene, "gather"))
        torch.testing.assert_close(output.double(), scene.expected(), atol=0.03, rtol=0)
    assert machine.calls[OPERATOR] == before
    [message] = log.messages
    assert cause in message
    assert "0.5 to 13% of throughput" in message


@pytest.mark.parametrize("is_on_in_old_host", [False, True])
def test_without_the_hosts_option_only_an_old_hosts_loss_is_logged(
    host, monkeypatch, log, is_on_in_old_host
):
    host.fused_block_softmax_adjustment = False
    enabled = ["fused_block_softmax_adjustment"] if is_on_in_old_host else []
    ops = SimpleNamespace(enabled_flags=lambda: enabled)
    monkeypatch.setitem(sys.modules, "vllm_hpu_extension.ops", ops)
    before = machine.calls[OPERATOR]
    flat_pa(**host_call(Scene([20, 7], dtype=torch.bfloat16), "gather"))
    assert machine.calls[OPERATOR] == before
    assert len(log.messages) == is_on_in_old_host
