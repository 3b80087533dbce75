"""The benchmarks' rivals run from the Gaudi's graphs, and pass their own checks there."""

import os

import pytest
from habana_frameworks import machine

from hpu_attn.cli.commands import report
from hpu_attn.cli.main import main
from hpu_attn.compat import flat_pa
from hpu_attn.config.profiles import load_profile
from hpu_attn.tools.bench import calibration, decode, mixed_steps, peer, prefill, sampling
from hpu_attn.tools.bench.constants import Constants
from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.results import Results, Timing
from hpu_attn.tools.bench.workload import Case
from hpu_attn.tools.doctor import self_check
from hpu_attn.tools.doctor.collective import time_all_reduces
from tests.doubles.processes import STARTUP
from tests.doubles.stand_in import DEVICE


@pytest.mark.parametrize("suite", [decode.sweep, prefill.prefill])
def test_a_suite_runs_from_graphs(suite):
    before = DEVICE.graphs.compilations()
    row = next(suite(Harness(DEVICE, repeats=1, quick=True)))
    assert "sdpa" in row.ms
    assert "fused" not in row.ms
    assert DEVICE.graphs.compilations() > before


def test_another_generations_benchmark_refuses(capsys):
    other = "gaudi1" if DEVICE.runtime.profile_name() != "gaudi1" else "gaudi2"
    assert main(["bench", "--generation", other]) == 2
    assert (
        f"for {other}, but the device here is {DEVICE.runtime.profile_name()}"
        in capsys.readouterr().err
    )


def test_each_probe_of_a_cards_constants_runs_and_passes_its_check(monkeypatch):
    monkeypatch.setattr(machine, "cards", 8)
    monkeypatch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
    monkeypatch.delenv("HLS_MODULE_ID", raising=False)
    # Ranks take seconds to start, and use no graph in either mode.
    all_reduces = time_all_reduces("hpu", 1) if machine.lazy else {8192: 1e-5, 2**23: 1e-3}
    assert list(all_reduces) == [8192, 2**23]
    constants = Constants(Harness(DEVICE, repeats=1, quick=True), "bfloat16", all_reduces)
    before = machine.calls.copy()
    for keys, measure in constants.in_order().items():
        if keys not in (("tile_tokens",), ("collective_us", "link_gb_s")):  # They may meet noise.
            assert tuple(measure(load_profile("gaudi2"))) == keys
    assert (machine.calls - before)["fp8_gemm"]
    assert not machine.eager_nodes


def test_the_timed_steps_are_replayed_and_the_cut_one_takes_more_graphs(monkeypatch):
    replays = {}

    def race(self, rivals, queued):
        for name, rival in rivals.items():
            before = machine.calls.copy()
            rival()
            calls = machine.calls - before
            assert calls["capture"] == calls["compile"] == 0
            replays[name] = calls["replay" if machine.lazy else "compiled_run"]
        return dict.fromkeys(rivals, Timing.exactly(1))

    monkeypatch.setattr(Harness, "race", race)
    list(mixed_steps.steps(Harness(DEVICE, repeats=1, quick=True)))
    assert 0 < replays["whole"] < replays["cut"]


@pytest.mark.parametrize(("generation", "is_on"), [(3, True), (2, False)])
def test_the_peer_is_told_to_fuse_its_softmax_on_a_gaudi3_whatever_the_shell_says(
    monkeypatch, generation, is_on
):
    flag = "VLLM_FUSED_BLOCK_SOFTMAX_ADJUSTMENT"
    seen = set()

    def as_served(self, compute):
        return lambda: (seen.add(os.environ[flag]), compute())[1]

    monkeypatch.setenv(flag, str(not is_on))
    monkeypatch.setattr(machine, "generation", generation)
    monkeypatch.setattr(peer, "installed_flat_pa", lambda: flat_pa)
    monkeypatch.setattr(Harness, "as_served", as_served)
    [row] = decode.peer(Harness(DEVICE, repeats=1, quick=True))
    assert seen == {str(is_on)}
    assert row.figures["peer_fused_softmax"] == is_on


def test_a_report_measures_the_cards_generation(tmp_path, monkeypatch):
    """In few cases, and with the timings of calibration made up: those of the double are noise."""
    monkeypatch.setattr(calibration, "MODELS", ["smollm2-135m"])
    monkeypatch.setattr(calibration, "crossover", lambda *_: 1.2)
    monkeypatch.setattr(decode, "sweep_cases", lambda *_: [Case(batch=1, context=128)])
    monkeypatch.setattr(prefill, "MODELS", ["smollm2-135m"])
    monkeypatch.setattr(machine, "cards", 1)
    monkeypatch.setattr(self_check, "self_checks", lambda *_: [("a check", lambda: "passed")])
    monkeypatch.setattr(report, "find_spec", lambda _: None)
    monkeypatch.setattr(Harness, "queue_length", 2)
    monkeypatch.setattr(Constants, "in_order", lambda self: {("link_gb_s",): self.collective})
    if not machine.lazy:  # Its search of the whole vocabulary takes long to compile.
        monkeypatch.delitem(sampling._REQUESTS, "top-p")
    status = main(["report", "--quick", "--repeats", "1", "--output", str(tmp_path)])
    assert status == 0, [file.read_text() for file in tmp_path.glob("*.txt")]
    assert "only one card is visible" in (tmp_path / "calibrate.txt").read_text()
    [step] = Results.load(tmp_path / "steps.json").suites["steps"]
    assert step.figures["cut estimate"] > step.figures["whole estimate"]
    assert not machine.eager_nodes
    assert load_profile(tmp_path / "profile.yaml").name == DEVICE.runtime.profile_name()
    assert Results.load(tmp_path / "bench.json").hardware["device"] == DEVICE.runtime.profile_name()
