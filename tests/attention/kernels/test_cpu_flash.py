"""The portable prefill on a CPU, where torch's flash attention computes the pieces."""

import math

import pytest
import torch

from hpu_attn.attention.kernels import cpu_flash
from hpu_attn.attention.kernels.arithmetic import CpuArithmetic
from tests.scenes import Scene


@pytest.fixture(params=[2**20, 2**11], autouse=True)
def _in_one_tile_and_in_many(request, monkeypatch):
    monkeypatch.setattr(CpuArithmetic, "tile_elements", request.param)
    calls, attend = [], cpu_flash.attend
    monkeypatch.setattr(cpu_flash, "attend", lambda *x: calls.append(x) or attend(*x))
    yield
    assert calls


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.3, 1e-50])
def test_ragged_contexts_are_right_at_any_scale(scale):
    scene = Scene([200, 190, 120], [120, 120, 120], options={"scale": scale})
    scene.check(scene.output("portable"))


# Torch treats the first key apart, and those that do not fill a vector.
@pytest.mark.parametrize("position", [0, 69, 70, 133])
@pytest.mark.parametrize("where", ["queries", "keys", "values"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_number_shows_in_exactly_the_queries_that_see_it(where, poison, position):
    scene = Scene([200, 190, 120], [120, 120, 120])
    clean = scene.output("portable")
    spoilt = torch.zeros(clean.shape, dtype=torch.bool)
    for sequence, context in ((1, 70), (2, 0)):
        rows = spoilt[120 * sequence : 120 * (sequence + 1)]
        if where == "queries":
            scene.queries[sequence][position % 120, 2, 5] = poison
            rows[position % 120, 2] = True
        elif position < scene.seq_lens[sequence]:
            getattr(scene, where)[sequence][position, 1, 5] = poison
            rows[max(0, position - context) :, 2:] = True
    output = scene.output("portable")
    assert torch.equal(output.isnan(), spoilt)
    assert torch.equal(output[~spoilt], clean[~spoilt])


def test_a_prompt_shorter_than_a_vector_keeps_its_nan():
    scene = Scene([3], [3])
    scene.keys[0][0] = math.nan
    assert scene.output("portable").isnan().all()
