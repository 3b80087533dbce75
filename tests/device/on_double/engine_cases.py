"""vLLM's engine on the Gaudi device layer, with the whole model step in graphs."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from habana_frameworks import machine
from habana_frameworks.torch import hpu
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily

from hpu_attn.device.graphs.static_inputs import StaticInputs
from hpu_attn.device.memory import MemoryState
from hpu_attn.vllm_plugin.versions import since
from tests.device.on_double.engines import (
    check_mixed_steps,
    count_launches,
    engine_on_double,
    greedy_sampler_only,
    mixed_buckets_only,
)
from tests.doubles.stand_in import DEVICE
from tests.engines import check_greedy, counters, greedy
from tests.models import random_prompts, save_tiny_model

FLAGS = {
    "HPU_ATTN_PROFILE": "gaudi3",
    "HPU_ATTN_DECODE_GRAPHS": "2",
    "HPU_ATTN_PROMPT_GRAPHS": "1",
    "VLLM_CONTIGUOUS_PA": "true",
    "VLLM_FULL_WARMUP": "true",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


class HostReads(TorchFunctionMode):
    """Notes each call by which the host could wait for a tensor's values."""

    def __init__(self, events):
        super().__init__()
        self._events = events

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        reads = name in ("item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__")
        copies = (name == "to" and "cpu" in args[1:]) or (name == "copy_" and self.loading)
        if reads or (copies and not kwargs.get("non_blocking")):
            self._events.append("read")
        return func(*args, **kwargs)


def assert_steps_overlap(engine, worker):
    """Each decode is launched before the host waits for the one before, and waits for no more."""
    events, runner, load = [], worker.runner, StaticInputs.load
    watch, waits = HostReads(events), machine.calls["synchronize"]
    watch.loading = False

    def noting(name, function):
        return lambda *args: (events.append(name), function(*args))[1]

    def watched_load(self, inputs):
        with patch.object(watch, "loading", True), nullcontext() if machine.lazy else watch:
            load(self, inputs)

    def unwatched_run(*arguments):
        """A mode that was not there when a graph was compiled would compile it again."""
        with nullcontext() if machine.lazy else _pop_mode_temporarily():
            run(*arguments)

    run = runner._graphs.run
    with (
        patch.object(runner._graphs, "run", unwatched_run),
        patch.object(StaticInputs, "load", watched_load),
        patch.object(runner, "forward", noting("launch", runner.forward)),
        patch.object(hpu.Event, "synchronize", noting("wait", hpu.Event.synchronize)),
        watch,
    ):
        greedy(engine, random_prompts([3, 5]), 8)
    assert events == ["launch", *["launch", "wait", "read"] * 7, "wait", "read"]
    assert machine.calls["synchronize"] == waits


@pytest.mark.parametrize("by_layer", ["true"] if machine.lazy else ["true", "false"])
def test_graphs_give_the_tokens_of_transformers_and_nothing_compiles_late(model, by_layer):
    flags = FLAGS | {"VLLM_T_COMPILE_REGIONAL_COMPILATION": by_layer}
    options = {"dtype": "float32", "num_gpu_blocks_override": 24}
    samplers = nullcontext()
    if by_layer == "false":  # The sampler and the profiling run are as in the case before.
        samplers, options["kv_cache_memory_bytes"] = greedy_sampler_only(), 2**18
    with samplers, engine_on_double(model, flags, **options) as (engine, worker):
        warm = machine.calls.copy()
        check_greedy(engine, model, random_prompts([1, 9, 30, 23], shared=17))
        served = machine.calls - warm
        assert served["sdpa"] > 0
        assert served["capture"] == served["compile"] == counters(engine)["late_compilations"] == 0
        assert torch.distributed.get_backend() == "hccl"
        assert_steps_overlap(engine, worker)
    assert not machine.copied_inputs
    assert not machine.eager_nodes


@pytest.mark.parametrize("by_layer", ["true"] if machine.lazy else ["true", "false"])
def test_mixed_steps_run_from_graphs_and_a_cut_launches_one_for_each_part(model, by_layer):
    flags = FLAGS | {"VLLM_T_COMPILE_REGIONAL_COMPILATION": by_layer, "VLLM_DEFRAG": "false"}
    flags["VLLM_CONTIGUOUS_PA"] = "false"
    options = {"dtype": "float32", "kv_cache_memory_bytes": 2**18}
    with (
        greedy_sampler_only(logprobs=True),
        mixed_buckets_only(),
        engine_on_double(model, flags, **options) as (engine, worker),
    ):
        launches = count_launches(worker.runner._graphs)
        check_mixed_steps(engine, model)
    # The model has two layers. Compiled by layer, the embedding and the norm are graphs too.
    whole = 3 if machine.lazy else {"true": 4, "false": 1}[by_layer]
    cut = whole + 2 * 3 + 2 * (not machine.lazy)
    assert launches == [(3, cut)] * 2 + [(0, whole)] * 4


if not machine.lazy:

    def test_the_layers_of_a_model_share_their_graphs(tmp_path):
        model = save_tiny_model(tmp_path, "qwen2", num_hidden_layers=6)
        flags = {"VLLM_SKIP_WARMUP": "true"}
        options = {"dtype": "float32", "kv_cache_memory_bytes": 2**18}
        with engine_on_double(model, flags, **options) as (engine, _):
            before = machine.calls["compile"]
            check_greedy(engine, model, random_prompts([9]), count=1)
            # The embedding, the first layer (which has no residual), the other five, the norm.
            # And beside the model: the prompt's write, the sampler and its token's write.
            assert machine.calls["compile"] - before == 4 + 3


def test_a_model_run_by_transformers_code_is_held_in_graphs(tmp_path):
    model = save_tiny_model(tmp_path, "starcoder2", num_hidden_layers=1)
    options = {"dtype": "float32", "kv_cache_memory_bytes": 2**18, "model_impl": "transformers"}
    flags = {"VLLM_SKIP_WARMUP": "true", "VLLM_DEFRAG": "false"}
    with engine_on_double(model, flags, **options) as (engine, _):
        check_greedy(engine, model, random_prompts([9]), count=1)
        before = machine.calls.copy()
        check_greedy(engine, model, random_prompts([9], seed=1), count=1)
        served = machine.calls - before
    # The prompt's write, the whole model, the sampler and its token's write.
    # From 0.30 on the model compiles in regions: the embedding, the layer and the norm.
    in_regions = since("0.30") and not machine.lazy
    assert served["replay" if machine.lazy else "compiled_run"] == (6 if in_regions else 4)
    assert served["capture"] == served["compile"] == 0


def test_the_cache_takes_what_the_profiling_run_leaves(model, monkeypatch):
    peaks, measure = [], DEVICE.memory.peak
    monkeypatch.setattr(DEVICE.memory, "peak", lambda run: peaks.append(measure(run)) or peaks[0])
    monkeypatch.setattr(DEVICE.memory, "state", lambda: MemoryState(2**22, 2**23))
    options = {"dtype": "bfloat16", "enforce_eager": True, "gpu_memory_utilization": 0.5}
    with engine_on_double(model, {"VLLM_SKIP_WARMUP": "true"}, **options) as (_, worker):
        caches = worker.runner.caches.by_layer.values()
        held = sum(cache.key.nbytes + cache.value.nbytes for cache in caches)
    # At least the K of the largest decode: 4 sequences of 64 tokens, 2 heads of 16, 2 bytes.
    # The sampler's state and its largest step are in it too.
    assert 4 * 64 * 2 * 16 * 2 < peaks[0] < 2**21
    block = 2 * 2 * 8 * 2 * 16 * 2
    assert 0 <= (2**22 - peaks[0]) // 2 - held < block


def test_float16_is_refused(model):
    with (
        pytest.raises(ValueError, match="float16 models on a Gaudi"),
        engine_on_double(model, dtype="float16"),
    ):
        pass
