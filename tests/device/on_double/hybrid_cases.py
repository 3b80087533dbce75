"""Hybrid models in vLLM's engine on the Gaudi device layer."""

import pytest
from habana_frameworks import machine

from tests.device.on_double.engines import (
    check_logprobs,
    check_outputs,
    engine_on_double,
    greedy_sampler_only,
)
from tests.engines import check_greedy
from tests.hybrids import HYBRIDS, TWO_LAYERS, save_hybrid
from tests.models import random_prompts

ON_DEMAND = {"VLLM_SKIP_WARMUP": "true", "VLLM_CONTIGUOUS_PA": str(machine.lazy)}
OPTIONS = {"dtype": "float32", "kv_cache_memory_bytes": 2**19}


# Compiling takes seconds, so it is done for one model of each kind of layer.
@pytest.mark.parametrize("family", HYBRIDS if machine.lazy else ["Qwen3-Next", "Granite 4.0-H"])
def test_chunks_and_prefix_hits_give_the_logprobs_of_transformers(tmp_path, family):
    model = save_hybrid(tmp_path, family, **TWO_LAYERS)
    prompts = random_prompts([15, 1, 9], shared=33)
    with (
        greedy_sampler_only(logprobs=True),
        engine_on_double(model, ON_DEMAND, **OPTIONS) as (engine, _),
    ):
        check_logprobs(engine, model, prompts)
        results = check_outputs(engine, model, prompts, count=4)
    assert all(result.num_cached_tokens for result in results)
    assert not machine.eager_nodes
    assert not machine.copied_inputs


if not machine.lazy:

    def test_more_recurrent_layers_compile_no_more_graphs(tmp_path):
        def compilations(recurrent_layers):
            kinds = ["linear_attention"] * recurrent_layers + ["full_attention"]
            folder = tmp_path / str(recurrent_layers)
            model = save_hybrid(folder, layer_types=kinds, num_hidden_layers=len(kinds))
            with engine_on_double(model, ON_DEMAND, **OPTIONS) as (engine, _):
                before = machine.calls["compile"]
                check_greedy(engine, model, random_prompts([9]), count=1)
                return machine.calls["compile"] - before

        # The first layer has a graph of its own, since it gets no residual.
        assert 0 < compilations(4) == compilations(2)
