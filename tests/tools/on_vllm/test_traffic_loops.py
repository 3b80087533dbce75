"""The benchmark of served traffic: the steps from vLLM's scheduler, and the command."""

import json

import pytest

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.cli.main import main
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.tools.bench.results import Results
from hpu_attn.tools.bench.traffic import loops, speculation
from hpu_attn.tools.bench.traffic.comparison import peer_throughputs, step_time
from hpu_attn.tools.bench.traffic.ideal import ideal_times
from hpu_attn.tools.bench.traffic.loops import LIMITS
from hpu_attn.tools.bench.traffic.ours import priced_steps
from hpu_attn.vllm_plugin.probes.closed_loop import ClosedLoop, Lengths, record

SMALL_LOOP = ClosedLoop(8, Lengths(20, 700), Lengths(5, 15), prefixes=1, prefix_tokens=1024)


@pytest.fixture(scope="module")
def small_loop():
    return loops.recorded(SMALL_LOOP)


def test_a_steady_loop_computes_each_token_once_and_keeps_its_clients_busy():
    """Each request takes 10 steps, and its client waits one more for the step in flight."""
    loop = ClosedLoop(clients=4, prompt=Lengths(200, 200), output=Lengths(10, 10))
    steps = record(loop, LIMITS, prefix_caching=True, num_steps=55).steady
    assert sum(step.is_sampled.sum() for step in steps) == 4 * 5 * 10
    assert sum(step.batch.query_lens.sum() for step in steps) == 4 * 5 * (200 + 9)
    assert sum(len(step.fresh_blocks) for step in steps) == 4 * 5 * 2


def test_a_prefix_is_computed_again_only_without_prefix_caching(small_loop):
    def least_context(steps):
        return min(step.batch.context_lens.min() for step in steps.steady)

    assert least_context(small_loop.with_prefix_caching) == 1024
    assert least_context(small_loop.without_prefix_caching) == 0


def test_a_seed_gives_the_same_steps_again(small_loop):
    def lengths(recorded):
        return [step.batch.seq_lens.tolist() for step in recorded.with_prefix_caching.steady]

    assert lengths(loops.recorded(SMALL_LOOP)) == lengths(small_loop)
    assert lengths(loops.recorded(SMALL_LOOP, seed=1)) != lengths(small_loop)


@pytest.mark.parametrize("card", ["gaudi2", "gaudi3"])
def test_no_step_of_ours_is_quicker_than_the_ideal(small_loop, card):
    time = step_time(load_profile(card))
    steps = small_loop.with_prefix_caching
    ours = priced_steps(steps, LIMITS, design_buckets(LIMITS, Settings(), time), time)
    for step, ideal in zip(ours, ideal_times(steps.steady, time), strict=True):
        assert step.seconds >= ideal


def test_the_command_gives_labelled_estimates_and_the_peers_best_flags(
    small_loop, monkeypatch, capsys, tmp_path
):
    monkeypatch.setattr(loops, "LOOPS", {"small": SMALL_LOOP})
    assert main(["traffic", "--profile", "gaudi3", "--fit", "--json"]) == 0
    output = capsys.readouterr().out
    assert json.loads(output)["estimated"] is True
    (tmp_path / "traffic.json").write_text(output)
    results = Results.load(tmp_path / "traffic.json")
    assert results.label.startswith("ESTIMATES")

    [row] = results.suites["traffic"]
    peers = peer_throughputs(small_loop, step_time(load_profile("gaudi3")))
    assert row.figures["peer"] == peers[row.case["peer's flags"]] == max(peers.values())
    assert row.figures["ours/peer"] == row.figures["ours"] / row.figures["peer"]
    assert 0 < row.figures["fitted/ideal"] <= 1


def test_the_command_estimates_what_a_head_gains_for_one_client(monkeypatch, capsys):
    """With 70% accepted, three drafts give 2.53 tokens a step, which bounds the gain."""
    loop = ClosedLoop(1, Lengths(20, 40), Lengths(100, 120))
    monkeypatch.setattr(loops, "LOOPS", {"small": loop})
    monkeypatch.setattr(speculation, "CLIENTS", [1])
    monkeypatch.setattr(speculation, "DRAFTERS", {"EAGLE-3": speculation.DRAFTERS["EAGLE-3"]})
    assert main(["traffic", "--profile", "gaudi2", "--drafts", "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    [row] = output["suites"]["speculation"]
    assert output["estimated"] is True
    assert 1.7 < row["figures"]["1"] < 2.53


def test_an_unknown_card_is_refused_by_name(capsys):
    assert main(["traffic", "--profile", "gaudi9"]) == 2
    assert "gaudi9" in capsys.readouterr().err
