"""Calibration on simulated timings, whose costs are known, and what the planner makes of them."""

from dataclasses import replace

import pytest

from hpu_attn import CacheLayout, PagedAttention
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.cli.commands import calibrate
from hpu_attn.cli.main import main
from hpu_attn.config.profiles import Provenance, load_profile
from hpu_attn.tools.bench import calibration, probes, shared_fit
from hpu_attn.tools.bench.cases import Case
from hpu_attn.tools.bench.estimate import layer_time
from hpu_attn.tools.bench.results import Timing


def timings(ms):
    return {name: Timing(time, time, time) for name, time in ms.items()}


def merging(case, profile):
    """In sliced blocks, what the model of time charges for a prefix beside its blocks."""
    profile = replace(profile, shared_block_cost=0, shared_query_cost=0)
    time = layer_time(case, profile, has_fused_sdpa=False)
    return time.of_part(DecodeShape(case.batch, 0, 0, shared=1)) / time.widest.sliced_block


@pytest.fixture
def calibrated(tmp_path, monkeypatch):
    """On a device that takes 1 ms for a sliced block, and 1.7 for a gathered one."""

    def paths(harness, workload):
        return timings({"gather": 2 + 17, "contiguous": 2 + 10 * workload.case.fragmentation})

    def run(reading_once=lambda blocks, readers: 5 * blocks, status=0):
        def prefixes(harness, case):
            blocks, readers = case.shared_blocks, case.batch
            more = {"no prefix": 0, "per reader": 1.7 * blocks * readers}
            more["once"] = reading_once(blocks, readers) + merging(case, fitted_with[-1])
            return timings({name: 50 + time for name, time in more.items()})

        monkeypatch.setattr(shared_fit, "_race", prefixes)
        assert main(["calibrate", "--quick", "--repeats=1", "--dtype=bfloat16", output]) == status
        return load_profile(tmp_path / "p.yaml")

    def fit_shared(harness, profile, layers):
        fitted_with.append(profile)
        return shared_fit.fit_shared(harness, profile, layers)

    fitted_with = []
    monkeypatch.setattr(calibration, "fit_shared", fit_shared)
    output = f"--output={tmp_path}/p.yaml"
    monkeypatch.setattr(calibration, "_race", paths)
    monkeypatch.setattr(calibration, "try_sharing", calibration.try_unmeasured)
    monkeypatch.setattr(calibrate, "time_ranks", lambda _: {1000: 51e-6, 101_000: 151e-6})
    return run


def test_it_finds_a_simulated_devices_costs_and_says_how_and_where(calibrated, capsys):
    profile = calibrated(lambda blocks, readers: blocks * (5 + 0.3 * readers))
    assert (profile.gathered_block_cost, profile.sliced_block_cost) == (1.7, 1)
    assert (profile.shared_block_cost, profile.shared_query_cost) == (5, 0.3)
    assert profile.sdpa_shared_block_cost is None
    for key in ("gathered_block_cost", "shared_block_cost"):
        assert profile.provenance[key].basis == "measured"
        assert profile.provenance[key].source.startswith("hpu-attn calibrate --quick on ")
    record = profile.calibration
    assert (record["device"], record["dtypes"]) == ("cpu", "bfloat16")
    assert record["method"].startswith("the portable kernel, in medians of 1 calls (quick")
    assert "torch 2." in record["software"]
    assert "auto is on average 0.0% slower" in capsys.readouterr().out


def test_prefixes_that_are_too_noisy_are_left_out_and_said_to_be(calibrated, capsys):
    assert calibrated(lambda *_: -1e6).shared_block_cost is None
    assert "Shared prefixes were NOT fitted" in capsys.readouterr().out


def test_it_measures_the_cpus_constants_and_names_those_that_it_keeps(calibrated, capsys):
    profile = calibrated()
    shipped = load_profile("cpu")
    printed = capsys.readouterr().out
    assert (profile.collective_us, profile.link_gb_s) == (50, 1)
    for key in ("launch_us", "matrix_tflops", "attention_tflops", "experts_us"):
        assert profile.provenance[key].source.startswith("hpu-attn calibrate --quick on ")
        assert f"\n{key} was NOT measured" not in printed
    for key in ("fp8_tflops", "fp8_experts_us", "tile_tokens", "expert_passes"):
        assert getattr(profile, key) == getattr(shipped, key)
        assert profile.provenance[key] == shipped.provenance[key]
        assert f"{key} was NOT measured, and keeps its shipped value and basis" in printed


def test_a_wrong_product_is_not_timed_and_costs_no_other_figure(calibrated, monkeypatch, capsys):
    def product_by(weight, *_):
        return lambda rows: rows @ weight, lambda rows: rows  # It lacks the transposition.

    monkeypatch.setattr(probes, "_product_by", product_by)
    profile = calibrated(status=1)
    assert profile.provenance["matrix_tflops"] == load_profile("cpu").provenance["matrix_tflops"]
    assert "--quick" in profile.provenance["launch_us"].source
    assert "FAILED with WrongResultError: A product of 32 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("where", "name", "options", "heeded"),
    [
        ("cpu", "portable", {}, "shared"),
        ("meta", "portable", {}, "sdpa_shared"),
        ("meta", "portable", {"logit_softcap": 30}, "shared"),
        ("cpu", "fused", {}, None),
    ],
)
@pytest.mark.parametrize("fitted", ["shared", "sdpa_shared"])
@pytest.mark.parametrize(("part", "cost"), [("block", 40), ("query", 2)])
def test_the_planner_heeds_the_fit_of_the_program_that_runs(
    tmp_path, where, name, options, heeded, fitted, part, cost
):
    key, base, case = f"{fitted}_{part}_cost", load_profile("gaudi3"), Case(shared=0.75)
    provenance = {**base.provenance, key: Provenance("measured", "A slow device")}
    (tmp_path / "p.yaml").write_text(replace(base, provenance=provenance, **{key: cost}).to_yaml())
    layout = CacheLayout(case.span, 128, 8, 128, device=where)
    attention = PagedAttention(layout, 32, kernel=name, profile=tmp_path / "p.yaml", **options)
    plan = attention.plan(case.tables(), [1024] * 16)
    assert ("6 shared blocks are read once" in plan.reason) == (fitted != heeded)
