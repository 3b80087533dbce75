"""The benchmarks' rivals run from the Gaudi's graphs, and pass their own checks there."""

import pytest

from hpu_attn.bench import decode, prefill
from hpu_attn.bench.harness import Harness
from hpu_attn.cli.main import main
from tests.doubles.stand_in import DEVICE


@pytest.mark.parametrize("suite", [decode.sweep, prefill.prefill])
def test_a_suite_runs_from_graphs(suite):
    before = DEVICE.compilations()
    row = next(suite(Harness(DEVICE, repeats=1, quick=True)))
    assert "sdpa" in row.ms
    assert "fused" not in row.ms
    assert DEVICE.compilations() > before


def test_another_generations_benchmark_refuses(capsys):
    other = "gaudi1" if DEVICE.profile_name() != "gaudi1" else "gaudi2"
    assert main(["bench", "--generation", other]) == 2
    assert f"for {other}, but the device here is {DEVICE.profile_name()}" in capsys.readouterr().err
