"""What lazy mode's graphs keep, and which shapes get one when memory is short."""

import gc
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from habana_frameworks import machine
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import PassShape
from hpu_attn.device.graphs.graph_set import GraphSet
from hpu_attn.engine.forward import PartKey
from tests.adapters import check_mixed_batch, save_adapter
from tests.device.on_double.engines import (
    check_logprobs,
    check_mixed_steps,
    engine_on_double,
    greedy_sampler_only,
    mixed_buckets_only,
)
from tests.doubles.stand_in import DEVICE
from tests.engine.mixed_steps import mixed_runner
from tests.engine.tiny import TinyModel
from tests.engines import check_greedy
from tests.models import random_prompts, save_tiny_model

FLAGS = {
    "VLLM_CONTIGUOUS_PA": "false",
    "HPU_ATTN_DECODE_GRAPHS": "6",
    "HPU_ATTN_PROMPT_GRAPHS": "4",
}
SKIPPING = FLAGS | {"VLLM_SKIP_WARMUP": "true"}
OPTIONS = {"dtype": "float32", "kv_cache_memory_bytes": 2**18}
MIB = 2**20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


def budget_of(size):
    return {"VLLM_GRAPH_RESERVED_MEM": str(size / DEVICE.memory.state().free)}


@contextmanager
def watching_runs():
    """Notes each run's key, whether a graph served it, and the memory that graphs have added."""
    runs, run = [], GraphSet.run
    gc.collect()
    before = machine.bytes_in_use

    def watched(self, graph, inputs, parts=()):
        run(self, graph, inputs, parts)
        for key in [graph.key, *(part.graph.key for part in parts)]:
            runs.append((key, self._ready[key].replay is not None, machine.bytes_in_use - before))

    with patch.object(GraphSet, "run", watched):
        yield runs


@pytest.mark.parametrize(("variable", "kept"), [(None, 1), ("1", 1), ("true", 3), ("false", 3)])
def test_a_graph_keeps_an_empty_but_its_other_results_only_with_the_tensor_cache(
    monkeypatch, variable, kept
):
    if variable:
        monkeypatch.setenv("PT_HPUGRAPH_DISABLE_TENSOR_CACHE", variable)
    source, output = torch.ones(2, MIB // 4)
    output = output.clone()

    def program():
        twice = source * 2
        four_times = (source + twice) + source
        DEVICE.runtime.launch()
        output.copy_(torch.empty_like(source).copy_(four_times + twice))

    before = machine.bytes_in_use
    replay = DEVICE.graphs.capture(program)
    assert (machine.bytes_in_use - before) // MIB == kept
    source.fill_(2)
    replay()
    assert output[0] == 12
    del replay
    assert machine.bytes_in_use == before


def test_the_double_frees_what_a_program_keeps_or_writes_through_a_view():
    buffer, kept = torch.zeros(4), []
    DEVICE.graphs.capture(lambda: kept.append(buffer + 1))
    assert kept[0].isnan().all()
    with pytest.raises(RuntimeError, match="a view"):
        DEVICE.graphs.capture(lambda: buffer[:2].fill_(1))


def test_a_graph_that_has_become_garbage_does_not_end_the_next_capture():
    output = torch.zeros(1)
    graphs = [DEVICE.graphs.capture(output.zero_)]

    def program():
        cycle = [graphs.pop()]
        cycle.append(cycle)
        del cycle
        output.fill_(len([[] for _ in range(100_000)]))  # So many objects start the collector.

    DEVICE.graphs.capture(program)
    assert output.item() == 100_000
    assert gc.isenabled()
    gc.collect()


def test_the_graphs_of_mixed_steps_hold_no_activations(model):
    with mixed_buckets_only(), engine_on_double(model, SKIPPING, **OPTIONS) as (engine, worker):
        check_mixed_steps(engine, model)
        ready = worker.runner._graphs._ready
        [whole] = worker.runner.buckets.mixed
        [cut] = worker.runner.buckets.cut
        for shape in (whole, cut):
            with torch.inference_mode(), Operators() as operators:
                ready[shape].program()
            # The double takes 64 bytes for each operator, and a cut copies the residual. One
            # layer's output would be 3,072 or 8,192 more.
            assert 0 < ready[shape].size <= 64 * (len(operators.seen) + 2)


def test_decodes_and_the_sampler_are_captured_before_the_prompts(model):
    with greedy_sampler_only():
        with engine_on_double(model, FLAGS, **OPTIONS) as (_, worker):
            ready = worker.runner._graphs._ready
            prompts = {graph.key for graph in worker.runner.passes.mixed_graphs()}
            needed = sum(shape.size for key, shape in ready.items() if key not in prompts)
        flags = FLAGS | budget_of(needed + 1000) | {"VLLM_FULL_WARMUP": "true"}
        with watching_runs() as runs, engine_on_double(model, flags, **OPTIONS) as (engine, _):
            check_greedy(engine, model, random_prompts([1, 9, 30, 23]), 6)
    assert {key for key, replayed, _ in runs if not replayed} == prompts & {x[0] for x in runs}
    assert prompts & {x[0] for x in runs}


def test_late_captures_keep_to_the_budget_and_the_decode_in_use_gets_a_graph(model):
    with engine_on_double(model, SKIPPING, **OPTIONS) as (engine, worker):
        check_logprobs(engine, model, random_prompts([3]))
        sizes = {key: shape.size for key, shape in worker.runner._graphs._ready.items()}
        decodes = {PassShape.of(shape) for shape in worker.runner.buckets.decode}
    small = sum(size for key, size in sizes.items() if not isinstance(key, PassShape | PartKey))
    budget = small + max(sizes.get(shape, 0) for shape in decodes) * 3 // 2
    flags = SKIPPING | budget_of(budget)
    with watching_runs() as runs, engine_on_double(model, flags, **OPTIONS) as (engine, _):
        for lengths in ([3], [40], [20, 30], [40] * 4, [3]):
            check_logprobs(engine, model, random_prompts(lengths, seed=len(runs)), count=8)
    assert budget / 2 < max(used for _, _, used in runs) <= budget
    assert len({key for key, replayed, _ in runs if replayed and key in decodes}) > 2
    missed = Counter(key for key, replayed, _ in runs if not replayed and key in decodes)
    assert 0 < max(missed.values()) <= 4  # two runs each time that it comes back into use


@pytest.mark.parametrize(("flag", "most"), [(None, 32), (16, 16), (64, 64)])
def test_only_prompts_beyond_the_capture_size_run_without_a_graph(model, flag, most):
    """As in vllm-gaudi, the size counts the context, and is by default a step's most tokens."""
    grid = {"BS_BUCKET_MAX": 1, "QUERY_BUCKET_MIN": 16, "QUERY_BUCKET_STEP": 16}
    flags = {f"VLLM_PROMPT_{name}": str(size) for name, size in grid.items()}
    flags |= {"VLLM_SKIP_WARMUP": "true", "VLLM_BUCKETING_STRATEGY": "lin"}
    options = OPTIONS | {"max_cudagraph_capture_size": flag}
    with watching_runs() as runs, engine_on_double(model, flags, **options) as (engine, _):
        for length in (12, 60):
            check_greedy(engine, model, random_prompts([length], seed=length), 2)
    sizes = set()
    for key, replayed, _ in runs:
        size = 0
        if isinstance(key, PassShape) and key.is_cut:
            size = key.tokens
        elif isinstance(key, PartKey) and isinstance(key.shape, PrefillShape):
            size = key.shape.rows * (key.shape.queries + key.shape.context)
        assert replayed == (size <= most), key
        sizes.add(size)
    assert sizes >= {0, 16, 32, 64}


def test_a_mixed_step_whose_whole_graph_would_be_too_large_is_cut():
    """The bucket of 20 tokens has two prompts of 28 with their context, and a step has 32."""
    runner = mixed_runner(TinyModel(), {"VLLM_SKIP_WARMUP": "true", "HPU_ATTN_GRAPHS": "true"})
    assert 20 not in {shape.tokens for shape in runner.buckets.mixed}
    assert all(runner.passes.graph(shape).may_capture for shape in runner.buckets.mixed)
    assert runner.buckets.mixed


def test_a_late_capture_of_an_adapters_write_leaves_the_other_adapter_alone(model, tmp_path):
    adapters = [save_adapter(tmp_path / str(r), model, r, r, ("v_proj",)) for r in (2, 5)]
    lora = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    with engine_on_double(model, SKIPPING, **OPTIONS, **lora) as (engine, worker):
        check_mixed_batch(engine, model, adapters[:1], random_prompts([4, 5]), 3)
        graphs, key = worker.runner._graphs, worker.runner.passes.adapter_slots.graph().key
        graphs._ready[key].replay = None  # As if it had given way.
        graphs._budget.remove(key)
        check_mixed_batch(engine, model, adapters, random_prompts([4, 5, 6], seed=1), 3)
        assert graphs._ready[key].replay


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_warm_up_downloads_every_list_of_shapes_that_a_step_does(model, monkeypatch):
    """The copies before a download are one recipe, which would otherwise be compiled late."""
    downloads, to_host = [], DEVICE.runtime.to_host

    def noting(tensors, copy):
        downloads.append(tuple((x.shape, x.dtype) for x in tensors))
        return to_host(tensors, copy)

    monkeypatch.setattr(DEVICE.runtime, "to_host", noting)
    flags = FLAGS | {"HPU_ATTN_DECODE_GRAPHS": "1", "HPU_ATTN_PROMPT_GRAPHS": "1"}
    options = OPTIONS | {"kv_cache_dtype": "fp8"}
    with engine_on_double(model, flags, **options) as (engine, _):
        warmed = set(downloads)
        downloads.clear()
        inputs = [{"prompt_token_ids": [5, 6, 7]}]
        for asked in ({}, {"logprobs": 1}, {"prompt_logprobs": 1}):
            engine.generate(inputs, max_tokens=2, **asked)
        engine.reports()
    assert len(set(downloads)) == 4  # with the count of saturated keys and values
    assert set(downloads) <= warmed
