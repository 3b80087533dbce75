"""The benchmarks' rivals run from the Gaudi's graphs, and pass their own checks there."""

import os

import pytest
from habana_frameworks import machine

from hpu_attn.cli.commands import report
from hpu_attn.cli.main import main
from hpu_attn.config.profiles import load_profile
from hpu_attn.tools.bench import calibration, decode, prefill
from hpu_attn.tools.bench.constants import Constants
from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.results import Results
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


def test_a_report_measures_the_cards_generation(tmp_path, monkeypatch):
    """In few cases, and with the timings of calibration made up: those of the double are noise."""
    monkeypatch.setattr(calibration, "MODELS", ["smollm2-135m"])
    monkeypatch.setattr(calibration, "crossover", lambda *_: 1.2)
    monkeypatch.setattr(decode, "sweep_cases", lambda *_: [Case(batch=1, context=128)])
    monkeypatch.setattr(prefill, "MODELS", ["smollm2-135m"])
    monkeypatch.setattr(machine, "cards", 1)
    monkeypatch.setattr(self_check, "self_checks", lambda *_: [("a check", lambda: "passed")])
    monkeypatch.setattr(report, "find_spec", lambda _: None)
    assert main(["report", "--quick", "--repeats", "1", "--output", str(tmp_path)]) == 0
    assert load_profile(tmp_path / "profile.yaml").name == DEVICE.runtime.profile_name()
    assert Results.load(tmp_path / "bench.json").hardware["device"] == DEVICE.runtime.profile_name()
