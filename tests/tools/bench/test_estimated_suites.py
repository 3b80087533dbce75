"""The suites that time what was only estimated. None asserts a speed."""

from types import SimpleNamespace

import pytest
import torch

from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.device.registry import device_for
from hpu_attn.engine.groups.paged import AttentionLayer
from hpu_attn.engine.sampling import SamplingParams
from hpu_attn.tools.bench import mixed_steps, sampling
from hpu_attn.tools.bench.harness import Harness, WrongResultError

QUICK = Harness(device_for("cpu"), repeats=1, quick=True)


def test_a_cut_step_is_estimated_at_three_more_launches_for_each_layer(caplog):
    [row] = mixed_steps.steps(QUICK)
    assert "Compiling after warm-up" not in caplog.text
    more_ms = row.figures["cut estimate"] - row.figures["whole estimate"]
    assert more_ms == pytest.approx(row.case["layers"] * 3 * QUICK.profile.launch_us / 1000)
    assert row.figures["cut/estimate"] == row.ms["cut"].median / row.figures["cut estimate"]


def test_a_cut_pass_that_runs_no_attention_is_not_timed(monkeypatch):
    monkeypatch.setattr(AttentionLayer, "run_part", lambda *_: None)
    with pytest.raises(WrongResultError, match="The cut pass has a relative error"):
        list(mixed_steps.steps(QUICK))


def test_decodes_that_miss_their_context_are_not_timed(monkeypatch):
    monkeypatch.setattr(KVCache, "write", lambda *_: None)
    with pytest.raises(WrongResultError, match="The whole pass has a relative error"):
        list(mixed_steps.steps(QUICK))


@pytest.mark.parametrize("card", ["gaudi2", "gaudi3"])
def test_a_cards_full_steps_are_planned_whole_and_cut_without_padding(monkeypatch, card):
    """They run on the meta device, where the weights take no memory."""
    monkeypatch.setenv("HPU_ATTN_PROFILE", card)
    harness = Harness(device_for("meta"), repeats=1)
    monkeypatch.setattr(KVCache, "write", lambda *_: None)
    monkeypatch.setattr(mixed_steps.Runner, "warm_up", lambda *_: None)
    monkeypatch.setattr(harness.device.memory, "state", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr(mixed_steps.MixedStep, "cached", (torch.zeros(1), torch.zeros(1)))
    for case in mixed_steps._cases(harness):
        with torch.device("meta"):
            weights = mixed_steps.HostWeights.random(case.architecture)
        seconds = []
        for is_cut in (False, True):
            runner = mixed_steps._runner(harness, case, weights, is_cut)
            seconds.append(mixed_steps._estimate(runner, case, is_cut))
        assert runner.time.card.model.linears.parameters == 6_979_321_856 / 4  # 8 of Llama's 32
        assert seconds[1] - seconds[0] == pytest.approx(runner.time.card.cuts(2))


@pytest.mark.parametrize(
    ("params", "allowed"),
    [
        (SamplingParams(temperature=0), {1}),
        (SamplingParams(temperature=1, top_k=3), {1, 2, 3}),
        (SamplingParams(temperature=1, top_p=0.75), {1, 2, 3}),
        (SamplingParams(temperature=1, top_k=3, top_p=0.75), {1, 2}),
    ],
)
def test_only_the_tokens_that_the_filters_leave_pass_the_samplers_check(params, allowed):
    logits = torch.tensor([[0.1, 0.4, 0.3, 0.2]]).log()
    for token in range(-1, 5):
        if token in allowed:
            sampling.check_tokens("tried", torch.tensor([token]), logits, params)
        else:
            with pytest.raises(WrongResultError, match=f"gave token {token}"):
                sampling.check_tokens("tried", torch.tensor([token]), logits, params)
