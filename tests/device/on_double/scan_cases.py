"""The recurrent layers' programs on the Gaudi device layer."""

import numpy as np
import pytest
import torch
from habana_frameworks import machine

from hpu_attn.device.graphs.static_inputs import StaticInputs
from hpu_attn.ops.recurrent import scan
from hpu_attn.ops.recurrent.kernel import RecurrentKernel
from hpu_attn.ops.recurrent.planning import Runs, ScanShape, StateDecodeShape, result_rows
from tests.device.on_double.checks import check_operators, run_on_fake_hpu, run_on_meta
from tests.doubles.stand_in import DEVICE
from tests.ops.recurrences import (
    KINDS,
    SCRATCH,
    SMALL,
    Layer,
    assert_close,
    assert_same_states,
    both,
    meta_program,
    random_step,
)

SHAPES = [StateDecodeShape(5), ScanShape(9, 6, SMALL.history, chunk_size=8)]
TOKENS = 80


@pytest.fixture(autouse=True)
def two_tiles(monkeypatch):
    monkeypatch.setattr(scan, "_TILE_TOKENS", 40)


def index_of(decodes, prompts):
    plans = [SHAPES[0].plan(decodes, SCRATCH), SHAPES[1].plan(prompts, SCRATCH)]
    return [plan.part_index for plan in plans], result_rows(plans, TOKENS)


@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_serves_every_step_and_never_copies_the_cache(kind):
    torch.manual_seed(0)
    layer = Layer.random(kind)
    kernel = RecurrentKernel(layer.rule(), DEVICE)
    inputs, gates = layer.random_tokens(TOKENS)
    cache = layer.random_cache(SCRATCH + 1)
    output = torch.zeros(TOKENS, SMALL.heads, SMALL.value_size)
    index = StaticInputs(index_of(Runs.none(), Runs.none()), DEVICE.torch_device)

    def program():
        output.copy_(kernel.run(inputs, gates, cache, *index.tensors))

    replay = DEVICE.graphs.capture(program)
    compilations = DEVICE.graphs.compilations()
    rng = np.random.default_rng(0)
    for _ in range(3):
        decodes, prompts, _ = random_step(rng, longest=12)
        expected, expected_cache = layer.expected(inputs, gates, cache, both(decodes, prompts))
        index.load(index_of(decodes, prompts))
        replay()
        DEVICE.runtime.synchronize()
        assert_close(output, expected)
        assert_same_states(cache, expected_cache)
    assert DEVICE.graphs.compilations() == compilations
    assert machine.copied_inputs == machine.eager_nodes == []


if machine.lazy:  # These do not depend on the mode.

    @pytest.mark.parametrize("kind", KINDS)
    @pytest.mark.parametrize("check", [run_on_meta, run_on_fake_hpu, check_operators])
    def test_the_programs_suit_a_card(check, kind):
        layer = Layer.random(kind)
        check(lambda device: meta_program(layer, SHAPES, device)[0])
