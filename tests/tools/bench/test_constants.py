"""The constants that calibration finds on a simulated card, whose times are worked out by hand."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B
from hpu_attn.tools.bench import calibration, probes
from hpu_attn.tools.bench.constants import Constants, NotMeasured
from hpu_attn.tools.bench.results import Timing
from hpu_attn.tools.doctor.collective import time_all_reduces

# Its memory is so fast that only the arithmetic and the fixed times count.
BASE = replace(load_profile("gaudi2"), bandwidth_gb_s=1e6)
CARD = SimpleNamespace(
    quick=False,
    on_cpu=False,
    repeats=9,
    kernels=["portable"],
    device=SimpleNamespace(
        ops=SimpleNamespace(hpu=object()), runtime=SimpleNamespace(profile_name=lambda: "gaudi2")
    ),
)
ALL_REDUCES = {8000: 30.4e-6, 8_000_000: 430e-6}  # 30 us, and 20 GB/s


def simulate(monkeypatch, tile=128, spread=0.0):
    """It has 200 TFLOPS, twice that in FP8, and 50 in attention. A launch takes 500 us."""

    def timing(seconds):
        ms = 1000 * seconds
        return Timing(ms, ms * (1 - spread), ms * (1 + spread))

    def products(harness, row_counts, width, dtype, fp8_max=None):
        per_row = 2 * width**2 / (400e12 if fp8_max else 200e12)
        return [timing(math.ceil(rows / tile) * tile * per_row) for rows in row_counts]

    def prefill(harness, case):
        # The chunk is two tiles, and the first skips the keys of the second.
        pairs = case.queries * case.context - (case.queries // 2) ** 2
        return timing(2 * pairs * 32 * 256 / 50e12)

    def experts(harness, layer, tokens, calls):
        """A call takes 90 us, or 250 in FP8, and each chosen expert makes 300 passes."""
        chosen = min(layer.count, tokens * layer.top_k)
        rows = max(tokens * layer.top_k / chosen, tile / 2)
        product = 2 * rows * 3 * layer.hidden * layer.inner / (400e12 if layer.fp8_max else 200e12)
        passes = 300 * tokens * 2 * layer.hidden / 1e15
        return timing(calls * ((250e-6 if layer.fp8_max else 90e-6) + chosen * (product + passes)))

    monkeypatch.setattr(probes, "time_launch", lambda harness: timing(500e-6))
    monkeypatch.setattr(probes, "time_products", products)
    monkeypatch.setattr(probes, "time_prefill", prefill)
    monkeypatch.setattr(probes, "time_experts", experts)


def calibrated(monkeypatch, base=BASE):
    record = {"device": "gaudi2", "method": "a simulation"}
    with_record = replace(base, calibration=record)
    monkeypatch.setattr(calibration, "_with_block_costs", lambda *_: with_record)
    monkeypatch.setattr(calibration, "fit_shared", lambda *_: {})
    return calibration.calibrate(CARD, base, ["bfloat16"], ALL_REDUCES)


def test_it_finds_every_constant_of_a_simulated_card(monkeypatch):
    simulate(monkeypatch)
    result = calibrated(monkeypatch)
    assert not result.kept
    expected = {
        "launch_us": 500,
        "matrix_tflops": 200,
        "fp8_tflops": 400,
        "tile_tokens": 128,
        "attention_tflops": 50,
        "collective_us": 30,
        "link_gb_s": 20,
        "experts_us": 90,
        "fp8_experts_us": 250,
        "expert_passes": 300,
    }
    found = {key: getattr(result.profile, key) for key in expected}
    assert found == pytest.approx(expected, rel=0.02)
    assert {result.profile.provenance[key].basis for key in expected} == {"measured"}


@pytest.mark.parametrize("tile", [1, 128, 256, 512])
def test_the_tile_is_the_step_in_a_products_time(monkeypatch, tile):
    simulate(monkeypatch, tile, spread=0.01)
    assert Constants(CARD, "bfloat16", {}).tile(BASE)["tile_tokens"].value == tile


def test_a_tile_that_noise_could_hide_is_not_measured(monkeypatch):
    simulate(monkeypatch, tile=256, spread=0.2)
    with pytest.raises(NotMeasured, match="too noisy"):
        Constants(CARD, "bfloat16", {}).tile(BASE)


def test_a_calibrated_profile_changes_the_designed_buckets(monkeypatch, tmp_path):
    simulate(monkeypatch)
    shipped = load_profile("gaudi2")
    (tmp_path / "mine.yaml").write_text(calibrated(monkeypatch, shipped).profile.to_yaml())
    limits = Limits(32, 2048, max_num_batched_tokens=1024, num_blocks=256, block_size=128)

    def designed(profile):
        return design_buckets(limits, Settings(), StepTime(CardTime(profile, LLAMA_3_8B), 128))

    assert designed(load_profile(tmp_path / "mine.yaml")) != designed(shipped)
    assert designed(replace(shipped, name="a copy")) == designed(shipped)


@pytest.mark.slow
def test_two_ranks_on_the_cpu_time_a_small_and_a_large_all_reduce():
    seconds = time_all_reduces("cpu", repeats=1)
    assert list(seconds) == [2 * 4096, 2 * 4096 * 1024]
    assert min(seconds.values()) > 0
