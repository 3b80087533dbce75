"""Gated DeltaNet and Mamba-2 against their recurrence in float64, and against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from hpu_attn.cost.meter import Meter, measure
from hpu_attn.device.base import Device
from hpu_attn.device.cpu import CpuDevice
from hpu_attn.device.meta import MetaDevice
from hpu_attn.device.uploads import uploaded
from hpu_attn.ops.recurrent import in_place, scan
from hpu_attn.ops.recurrent.kernel import RecurrentKernel
from hpu_attn.ops.recurrent.planning import (
    ZERO_STATE,
    Runs,
    ScanShape,
    StateDecodeShape,
    StateDraftsShape,
    result_rows,
)
from hpu_attn.ops.recurrent.states import Pending, StateCache, StateSize
from hpu_attn.tools.bench.harness import Harness, WrongResultError
from hpu_attn.tools.bench.recurrent import TransformersLayer, checked_rivals
from tests.ops.recurrences import (
    GRANITE_MICRO,
    KINDS,
    QWEN_27B,
    SCRATCH,
    SMALL,
    Layer,
    assert_close,
    assert_same_states,
    both,
    meta_program,
    random_step,
    runs_of,
    steering,
)

CPU = CpuDevice(torch.device("cpu"))
# Any device but the CPU runs a card's form.
AS_A_CARD = Device(CPU.torch_device, CPU.runtime, CPU.memory, CPU.graphs, CPU.ops)
META = MetaDevice(torch.device("meta"))
REAL_SIZES = [("gated_delta_net", QWEN_27B), ("mamba2", GRANITE_MICRO)]


@pytest.fixture(params=KINDS)
def layer(request):
    torch.manual_seed(0)
    return Layer.random(request.param)


@pytest.fixture(params=[CPU, AS_A_CARD], ids=["in place", "a card's form"])
def device(request):
    return request.param


@pytest.fixture
def small_tiles(monkeypatch):
    """Runs then begin, go on and end in different tiles."""
    monkeypatch.setattr(scan, "_TILE_TOKENS", 48)
    monkeypatch.setattr(in_place, "_TILE_NUMBERS", 48 * SMALL.channels)


def run(layer, device, inputs, gates, cache, plans):
    kernel = RecurrentKernel(layer.rule(), device)
    return kernel.run(inputs, gates, cache, *steering(plans, len(inputs)))


def padded_plans(rng, decodes, prompts, history, chunk_size):
    least = ScanShape.of(prompts, history, chunk_size)
    shape = replace(least, chunks=least.chunks + rng.integers(3), runs=least.runs + rng.integers(2))
    decode = StateDecodeShape(len(decodes.lengths) + rng.integers(3))
    return [decode.plan(decodes, SCRATCH), shape.plan(prompts, SCRATCH)]


@pytest.mark.parametrize("seed", range(8))
def test_a_step_gives_the_recurrences_results_and_states(layer, device, small_tiles, seed):
    rng = np.random.default_rng(seed)
    size = replace(SMALL, key_heads=int(rng.choice([1, 2, 6])), conv_width=rng.integers(2, 6))
    layer = Layer.random(layer.kind, size)
    chunk_size = [4, 16, 24, 64][seed % 4]
    decodes, prompts, num_tokens = random_step(rng, longest=3 * chunk_size)
    plans = padded_plans(rng, decodes, prompts, size.history, chunk_size)
    inputs, gates = layer.random_tokens(num_tokens)
    cache = layer.random_cache(SCRATCH + 1)
    expected, expected_cache = layer.expected(inputs, gates, cache, both(decodes, prompts))

    assert_close(run(layer, device, inputs, gates, cache, plans), expected)
    assert_same_states(cache, expected_cache)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_number_stays_in_its_request(layer, device, small_tiles, seed, poison):
    """Each request in turn is the only sound one. Stale blocks, padding and scratch are bad too."""
    rng = np.random.default_rng(seed)
    decodes, prompts, num_tokens = random_step(rng, longest=40)
    plans = padded_plans(rng, decodes, prompts, SMALL.history, chunk_size=16)
    inputs, gates = layer.random_tokens(num_tokens)
    before = layer.random_cache(SCRATCH + 1)
    after = StateCache(before.conv.clone(), before.recurrent.clone())
    expected = run(layer, device, inputs, gates, after, plans)

    def only(rows, tensor):
        poisoned = torch.full_like(tensor, poison)
        poisoned[rows] = tensor[rows]
        return poisoned

    for first, length, read, write in np.transpose(both(decodes, prompts)).tolist():
        rows = slice(first, first + length)
        blocks = [] if read == ZERO_STATE else [read]
        cache = StateCache(only(blocks, before.conv), only(blocks, before.recurrent))
        result = run(layer, device, only(rows, inputs), only(rows, gates), cache, plans)
        assert torch.equal(result[rows], expected[rows])
        assert torch.equal(cache.recurrent[write], after.recurrent[write])
        assert torch.equal(cache.conv[write], after.conv[write])
        assert not result[-1].any()  # The last token is padding.


@pytest.mark.parametrize("seed", range(4))
def test_runs_that_are_divided_among_calls_give_the_same(layer, device, seed):
    rng = np.random.default_rng(seed)
    decodes, prompts, num_tokens = random_step(rng, longest=50)
    runs = both(decodes, prompts)
    shape = ScanShape(chunks=1 + seed, runs=1 + seed // 2, history=SMALL.history, chunk_size=8)
    inputs, gates = layer.random_tokens(num_tokens)
    cache = layer.random_cache(SCRATCH + 1)
    expected, expected_cache = layer.expected(inputs, gates, cache, runs)

    plans = [shape.plan(call, SCRATCH) for call in shape.divide(runs)]
    assert sum((plan.token_indices >= 0).sum() for plan in plans) == runs.lengths.sum()
    assert_close(sum(run(layer, device, inputs, gates, cache, [plan]) for plan in plans), expected)
    assert_same_states(cache, expected_cache)


@pytest.mark.parametrize("queries", [2, 4])
def test_states_take_only_the_accepted_drafts_and_no_nan_of_a_rejected_one(layer, device, queries):
    lengths = np.array([queries, 1, queries, 2])
    counts = np.array([queries, 1, 1, 1])
    blocks = np.array([7, 2, 30, 11])
    runs = Runs(lengths.cumsum() - lengths, lengths, blocks, blocks)
    inputs, gates = layer.random_tokens(int(lengths.sum()))
    cache = layer.random_cache(SCRATCH + 1)
    expected, _ = layer.expected(inputs, gates, cache, runs)
    _, expected_cache = layer.expected(inputs, gates, cache, runs._replace(lengths=counts))
    inputs[-1] = gates[-1] = torch.nan
    cache.pending = Pending.zeros(4, layer.size, cache.conv)

    plan = StateDraftsShape(rows=5, queries=queries).plan(runs, SCRATCH)
    index, rows = uploaded((plan.part_index, result_rows([plan], len(inputs))), "cpu")
    kernel = RecurrentKernel(layer.rule(), device)
    assert_close(kernel.run(inputs, gates, cache, [index], rows)[:-1], expected[:-1])
    kernel.accept(cache, torch.from_numpy(blocks), torch.from_numpy(counts))
    assert_same_states(cache, expected_cache)


def test_an_idle_part_touches_only_the_scratch_block(layer, device):
    inputs, gates = layer.random_tokens(5)
    cache = layer.random_cache(SCRATCH + 1)
    before = StateCache(cache.conv.double(), cache.recurrent.double())
    shapes = [StateDecodeShape(3), ScanShape(3, 2, SMALL.history)]
    parts = uploaded([shape.idle_index(SCRATCH) for shape in shapes], CPU.torch_device)
    RecurrentKernel(layer.rule(), device).run(inputs, gates, cache, parts)
    assert_same_states(cache, before, tolerance=0)


@pytest.mark.parametrize("chunk_size", [64, 128])
@pytest.mark.parametrize("noise", [0, 1e-3, 0.1])
@pytest.mark.parametrize("beta_logit", [0, 3, 20])
def test_repeated_keys_that_never_decay_are_exact(device, chunk_size, noise, beta_logit):
    """This is where a series for the triangular inverse fails."""
    torch.manual_seed(0)
    layer = Layer.random("gated_delta_net")._replace(a_log=torch.full([SMALL.heads], -30.0))
    inputs, gates = layer.random_tokens(2 * chunk_size)
    keys = slice(SMALL.key_heads * SMALL.key_size, 2 * SMALL.key_heads * SMALL.key_size)
    inputs[:, keys] = inputs[0, keys] + noise * inputs[:, keys]
    gates[:, : SMALL.heads] = beta_logit
    runs = runs_of((0, len(inputs), 0, 0))
    cache = layer.random_cache(SCRATCH + 1)
    expected, expected_cache = layer.expected(inputs, gates, cache, runs)

    plan = ScanShape.of(runs, SMALL.history, chunk_size).plan(runs, SCRATCH)
    assert_close(run(layer, device, inputs, gates, cache, [plan]), expected)
    assert_same_states(cache, expected_cache)


def test_tokens_that_wipe_the_state_leave_those_after_them_exact(layer, device):
    """The sum of a chunk's log decays is then huge, and the later ones are lost in its rounding."""
    layer = layer._replace(a_log=torch.full([SMALL.heads], 4.0))
    inputs, gates = layer.random_tokens(128)
    time_steps = gates[:, -SMALL.heads :]
    time_steps -= 7
    time_steps[:20] = 30
    runs = runs_of((0, len(inputs), 0, 0))
    cache = layer.random_cache(SCRATCH + 1)
    expected, expected_cache = layer.expected(inputs, gates, cache, runs)

    plan = ScanShape.of(runs, SMALL.history).plan(runs, SCRATCH)
    assert_close(run(layer, device, inputs, gates, cache, [plan])[20:], expected[20:])
    assert_same_states(cache, expected_cache)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2**-8)])
def test_bfloat16_rounds_only_what_is_stored_in_it(layer, device, dtype, tolerance):
    rng = np.random.default_rng(0)
    decodes, prompts, num_tokens = random_step(rng, longest=100)
    inputs, gates = (tensor.bfloat16() for tensor in layer.random_tokens(num_tokens))
    cache = layer.random_cache(SCRATCH + 1)
    cache = StateCache(cache.conv.bfloat16(), cache.recurrent.to(dtype))
    expected, expected_cache = layer.expected(inputs, gates, cache, both(decodes, prompts))

    plans = padded_plans(rng, decodes, prompts, SMALL.history, chunk_size=16)
    result = run(layer, device, inputs, gates, cache, plans)
    assert result.dtype == torch.bfloat16
    assert_close(result, expected, 2**-8)
    assert_same_states(cache, expected_cache, tolerance)


def test_a_float32_history_gives_bfloat16_inputs_the_same_results(layer, device):
    rng = np.random.default_rng(1)
    decodes, prompts, num_tokens = random_step(rng, longest=40)
    inputs, gates = (tensor.bfloat16() for tensor in layer.random_tokens(num_tokens))
    narrow = layer.random_cache(SCRATCH + 1)
    narrow.conv = narrow.conv.bfloat16()
    wide = StateCache(narrow.conv.float(), narrow.recurrent.clone())
    plans = padded_plans(rng, decodes, prompts, SMALL.history, chunk_size=16)
    results = [run(layer, device, inputs, gates, cache, plans) for cache in (narrow, wide)]
    assert torch.equal(*results)


def test_a_graph_on_the_cpu_follows_a_new_index(layer):
    shapes = [StateDecodeShape(7), ScanShape(16, 7, SMALL.history, chunk_size=16)]
    kernel = RecurrentKernel(layer.rule(), CPU)
    inputs, gates = layer.random_tokens(200)
    cache = layer.random_cache(SCRATCH + 1)
    idle = steering([shape.plan(Runs.none(), SCRATCH) for shape in shapes], len(inputs))
    graph = make_fx(lambda parts, rows: kernel.run(inputs, gates, cache, parts, rows))(*idle)

    decodes, prompts, _ = random_step(np.random.default_rng(0), longest=32)
    expected, expected_cache = layer.expected(inputs, gates, cache, both(decodes, prompts))
    plans = [shapes[0].plan(decodes, SCRATCH), shapes[1].plan(prompts, SCRATCH)]
    assert_close(graph(*steering(plans, len(inputs))), expected)
    assert_same_states(cache, expected_cache)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("sequences", "tokens"), [(3, 1), (2, 150)])
def test_transformers_layer_agrees_and_would_see_a_wrong_rate(device, kind, sequences, tokens):
    torch.manual_seed(0)
    theirs = getattr(TransformersLayer, kind)(StateSize(2, 4, 8, 16, 4))
    with torch.inference_mode():
        checked_rivals(Harness(device, repeats=1), theirs, sequences, tokens)
        theirs.rule.decay_rate = theirs.rule.decay_rate * 1.1
        with pytest.raises(WrongResultError):
            checked_rivals(Harness(device, repeats=1), theirs, sequences, tokens)


@pytest.mark.parametrize(("tokens", "runs"), [(1, 4), (8, 1), (9, 2), (24, 3), (25, 3), (3, 3)])
def test_a_covering_shape_is_the_least_that_holds_every_division(tokens, runs):
    shape = ScanShape.covering(tokens, runs, history=3, chunk_size=8)
    most_chunks = 0
    for cuts in np.ndindex(*[tokens + 1] * (runs - 1)):
        lengths = np.diff([0, *sorted(cuts), tokens])
        division = runs_of(*[(0, length, 0, 0) for length in lengths if length])
        assert shape.holds(division)
        most_chunks = max(most_chunks, ScanShape.of(division, 3, 8).chunks)
    assert shape.chunks == most_chunks


@pytest.mark.parametrize(
    ("shape", "runs"),
    [
        (StateDecodeShape(1), [(0, 1, 0, 0), (1, 1, 1, 1)]),
        (StateDecodeShape(2), [(0, 2, 0, 0)]),
        (StateDecodeShape(2), [(0, 1, ZERO_STATE, 0)]),
        (ScanShape(2, 2, 3), [(0, 65, 0, 0), (65, 1, 1, 1)]),
        (ScanShape(2, 1, 3), [(0, 1, 0, 0), (1, 1, 1, 1)]),
    ],
)
def test_runs_that_do_not_fit_are_refused(shape, runs):
    with pytest.raises(ValueError, match=f"A {shape} does not hold"):
        shape.plan(runs_of(*runs), SCRATCH)


@pytest.mark.parametrize(("kind", "size"), REAL_SIZES)
def test_a_decode_reads_and_writes_the_cache_once_and_passes_nine_times_over_copies(kind, size):
    """The gather, the product and the scatter take one each, and the unfused update six."""
    program, cache = meta_program(Layer.random(kind, size), [StateDecodeShape(32)], META)
    meter = Meter()
    meter.name("cache", [cache.conv, cache.recurrent])
    cost = meter.measure(program)
    state_bytes = 32 * size.state_bytes(torch.bfloat16, torch.float32)
    assert cost.bytes_by_kind["cache"] == 2 * state_bytes
    assert 11 < cost.bytes_moved / state_bytes < 11.5


@pytest.mark.parametrize(("kind", "size"), REAL_SIZES)
def test_8192_tokens_take_under_a_gib_and_under_a_thousand_operators(kind, size):
    shapes = [StateDecodeShape(4), ScanShape(8192 // 64, 4, size.history)]
    cost = measure(meta_program(Layer.random(kind, size), shapes, META)[0])
    assert cost.peak_bytes < 2**30
    assert cost.operators < 1000
    assert cost.by_operator["index_copy"] == 2  # one for each tensor of the cache
