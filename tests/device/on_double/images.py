"""Holds prompts with images against transformers on the double, in whole and in cut passes."""

from contextlib import nullcontext

import torch
from habana_frameworks import machine

from hpu_attn.device.graphs.static_inputs import StaticInputs
from tests.device.on_double.engines import engine_on_double, greedy_sampler_only, mixed_buckets_only
from tests.device.on_double.operators import Objections
from tests.doubles.stand_in import DEVICE
from tests.engines import counters
from tests.images import check_images, picture, prompt_with, save_image_model

_FLAGS = {"VLLM_FULL_WARMUP": "true", "VLLM_CONTIGUOUS_PA": "false"}
_OPTIONS = {"dtype": "float32", "kv_cache_memory_bytes": 2**20, "skip_tokenizer_init": False}
# An image of Gemma 4 has up to 70 tokens, more than `mixed_buckets_only` has room for.
_GEMMA_4_OPTIONS = _OPTIONS | {"max_model_len": 192, "max_num_batched_tokens": 80}
_FEW_GRAPHS = {"HPU_ATTN_DECODE_GRAPHS": "1", "HPU_ATTN_PROMPT_GRAPHS": "1"}


def check_on_one_card(folder, family):
    """Nothing compiles after warm-up, and a card has every operator."""
    model = save_image_model(folder, family)
    with (
        greedy_sampler_only(logprobs=True),
        nullcontext() if "Gemma 4" in family else mixed_buckets_only(),
        engine_on_double(model, _FLAGS | _FEW_GRAPHS, **_options(family)) as (engine, worker),
    ):
        warm = machine.calls.copy()
        _check_steps(engine, model, family)
        served = machine.calls - warm
        assert served["replay" if machine.lazy else "compiled_run"] > 0
        assert served["capture"] == served["compile"] == counters(engine)["late_compilations"] == 0
        if machine.lazy:
            objections = _objections_to(worker.runner.passes.mixed_graphs())
            assert not objections, f"Not on a Gaudi: {objections}"
    assert not machine.eager_nodes
    assert not machine.copied_inputs


def check_on_two_cards(folder, family):
    from tests.device.on_double.ranks import GreedyWorker, MixedWorker, two_ranks_on_double

    model = save_image_model(folder, family)
    worker = GreedyWorker if "Gemma 4" in family else MixedWorker
    flags = _FLAGS | _FEW_GRAPHS | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with two_ranks_on_double(model, worker, flags, **_options(family)) as engine:
        _check_steps(engine, model, family)


def _options(family):
    return _GEMMA_4_OPTIONS if "Gemma 4" in family else _OPTIONS


def _check_steps(engine, model, family):
    """The first step ends within an image, or before it. Then a small image joins the decodes."""
    long = prompt_with(family, 15, picture(48, 16, seed=1), picture(16, 40, seed=2), 1)
    short = prompt_with(family, picture(8, 16, seed=3), 1)
    prompts = [prompt_with(family, 5), long, short]
    check_images(engine.llm, model, prompts, prompt_logprobs=False)


def _objections_to(graphs):
    objections = Objections()
    for graph in graphs:
        inputs = StaticInputs(graph.idle_inputs(), DEVICE.torch_device)
        with torch.inference_mode(), objections:
            graph.program_on(inputs.tensors, DEVICE)()
    return sorted(objections.found - {None})
