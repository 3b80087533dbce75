"""Gated DeltaNet and Mamba-2 against their recurrence in float64."""

import numpy as np
import pytest
import torch

from hpu_attn.device.cpu import CpuDevice
from hpu_attn.ops.recurrent.kernel import RecurrentKernel
from hpu_attn.ops.recurrent.planning import ZERO_STATE, Runs, ScanShape, StateDecodeShape
from tests.ops.recurrences import KINDS, Layer, runs_of, uploaded

SCRATCH = 40


@pytest.fixture(params=KINDS)
def layer(request):
    torch.manual_seed(0)
    return Layer.random(request.param)


def run(layer, inputs, gates, cache, plans):
    kernel = RecurrentKernel(layer.rule(), CpuDevice(torch.device("cpu")))
    return kernel.run(inputs, gates, cache, *uploaded(plans, len(inputs)))


def assert_close(actual, expected, tolerance=2e-5):
    error = (actual.double() - expected).abs().max()
    assert error <= tolerance * expected.abs().max()


def random_step(rng, longest):
    """Return decodes, prompts and the number of tokens. Gaps between the runs are padding."""
    blocks = iter(rng.permutation(SCRATCH).tolist())
    decodes = []
    prompts = []
    first = 0
    for is_decode in rng.permutation([True, False, *(rng.random(4) < 0.5)]):
        first += rng.integers(2)
        write = next(blocks)
        read = rng.choice([ZERO_STATE, write, next(blocks)])
        for _ in range(1 if is_decode else rng.integers(1, 4)):  # It leaves states on its way.
            length = 1 if is_decode else rng.choice([1, 2, rng.integers(1, longest)])
            (decodes if is_decode else prompts).append((first, length, read, write))
            first += length
            read = write
            write = next(blocks)
    return runs_of(*decodes), runs_of(*prompts), first + 1


@pytest.mark.parametrize("seed", range(10))
def test_a_step_gives_the_recurrences_results_and_states(layer, seed):
    rng = np.random.default_rng(seed)
    chunk_size = int(rng.choice([4, 16, 64]))
    decodes, prompts, num_tokens = random_step(rng, longest=3 * chunk_size)
    least = ScanShape.of(prompts, layer.size.history, chunk_size)
    shape = ScanShape(least.chunks + seed % 3, least.runs + seed % 2, least.history, chunk_size)
    plans = [
        StateDecodeShape(len(decodes.lengths) + seed % 3, may_start=True).plan(decodes, SCRATCH),
        shape.plan(prompts, SCRATCH),
    ]
    inputs, gates = layer.random_tokens(num_tokens)
    cache = layer.random_cache(SCRATCH + 1)
    all_runs = Runs._make(np.concatenate([decodes, prompts], 1))
    expected, expected_cache = layer.expected(inputs, gates, cache, all_runs)

    assert_close(run(layer, inputs, gates, cache, plans), expected)
    assert_close(cache.recurrent[:SCRATCH], expected_cache.recurrent[:SCRATCH])
    assert torch.equal(cache.conv[:SCRATCH].double(), expected_cache.conv[:SCRATCH])
