"""Each build of the fused kernel gives the oracle's results."""

import pytest
import torch
from hypothesis import given

from hpu_attn.device import native
from tests.scenes import forking_scenes, scenes


@pytest.mark.parametrize("build", native.runnable_builds()[1:])
@given(scene=scenes() | forking_scenes())
def test_the_builds_for_older_cpus_match_the_oracle(monkeypatch, build, scene):
    monkeypatch.setenv("HPU_ATTN_CPU_BUILD", build)
    scene.check(scene.output("fused"))


def test_the_widest_build_that_the_cpu_runs_is_the_default():
    widest = {"AVX2": "avx2", "AVX512": "avx512"}.get(torch.backends.cpu.get_cpu_capability())
    assert native.build().startswith(widest or "baseline")
