"""Embeddings and scores from vLLM's engine on the Gaudi device layer."""

from collections import Counter

import pytest
import torch
from habana_frameworks import machine

from tests.device.on_double.engines import engine_on_double
from tests.engines import counters
from tests.models import random_prompts
from tests.pooling import (
    check_embeddings,
    check_isolation,
    check_pairs,
    pooled,
    reference_embedding,
    reference_model,
    save_pooling_model,
)

WARMED = {"VLLM_FULL_WARMUP": "true", "HPU_ATTN_PROMPT_GRAPHS": "2"}
OPTIONS = {"dtype": "float32", "skip_tokenizer_init": False}
ENCODER = OPTIONS | {"max_num_batched_tokens": 256, "max_cudagraph_capture_size": None}
ENCODER |= {"max_num_seqs": 8}
# These take a part of several rows, and the few take one row.
MANY = random_prompts([40, 1, 64, 30, 35, 9, 41])
FEW = random_prompts([20, 1, 6])


def check_nothing_compiled(engine, warm):
    served = machine.calls - warm
    assert served["replay" if machine.lazy else "compiled_run"] > 0
    assert served["capture"] == served["compile"] == counters(engine)["late_compilations"] == 0
    assert machine.eager_nodes == machine.copied_inputs == []


def test_an_encoder_packs_its_inputs_and_keeps_a_nan_in_its_own(tmp_path):
    from vllm.config import PoolerConfig

    model = save_pooling_model(tmp_path, "RobertaModel", poisoned=True)
    by_mean = PoolerConfig(pooling_type="MEAN")
    with engine_on_double(model, WARMED, pooler_config=by_mean, **ENCODER) as (engine, _):
        warm = machine.calls.copy()
        check_embeddings(engine, model, MANY, "MEAN")
        assert counters(engine)["forward_passes"] == 1
        assert (machine.calls - warm)["sdpa"] == 2  # one for each layer
        check_isolation(engine, model, MANY, "MEAN")
        check_isolation(engine, model, FEW, "MEAN")
        check_nothing_compiled(engine, warm)


@pytest.mark.skipif(not machine.lazy, reason="scripts/check_bridge.py compiles a decoder.")
def test_a_decoder_warms_no_decode_or_sampler_and_compiles_nothing_late(tmp_path):
    model = save_pooling_model(tmp_path, "Qwen3Model", poisoned=True)
    with engine_on_double(model, WARMED, kv_cache_memory_bytes=2**18, **OPTIONS) as running:
        engine, worker = running
        warmed = [str(key) for key in worker.runner._graphs._ready]
        assert "pooling of 4 inputs" in warmed
        assert not [name for name in warmed if "decode" in name or "sampl" in name]
        warm = machine.calls.copy()
        for _ in range(2):  # The second time, the first prompt has one token left to compute.
            check_embeddings(engine, model, random_prompts([1, 31, 5], shared=32), "LAST")
        check_isolation(engine, model, FEW, "LAST")
        check_nothing_compiled(engine, warm)


@pytest.mark.skipif(not machine.lazy, reason="The numbers are the same, and compiling is slow.")
def test_an_encoder_in_bfloat16_strays_at_most_twice_as_far_as_transformers(tmp_path):
    model = save_pooling_model(tmp_path, "BertModel")
    with engine_on_double(model, WARMED, **ENCODER | {"dtype": "auto"}) as (engine, _):
        assert engine.llm.model_config.dtype == torch.bfloat16
        ours = pooled(engine, MANY, use_activation=False)
    exact = torch.stack([reference_embedding(model, prompt, "CLS") for prompt in MANY])
    reference_model(model).bfloat16()
    theirs = torch.stack([reference_embedding(model, prompt, "CLS") for prompt in MANY])
    assert (ours - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()


@pytest.mark.skipif(not machine.lazy, reason="scripts/check_bridge.py compiles it for two ranks.")
def test_two_ranks_score_pairs_and_compile_nothing_late(tmp_path):
    from tests.device.on_double.ranks import WatchedWorker, two_ranks_on_double

    model = save_pooling_model(tmp_path, "BertForSequenceClassification", num_labels=1)
    flags = WARMED | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with two_ranks_on_double(model, WatchedWorker, flags, **ENCODER) as engine:
        warm = engine.llm.collective_rpc("seen")
        check_pairs(engine, model)
        for before, after in zip(warm, engine.llm.collective_rpc("seen"), strict=True):
            served = Counter(after["calls"]) - Counter(before["calls"])
            assert served["replay"] > 0
            assert served["capture"] == 0
        assert [rank["counters"]["late_compilations"] for rank in engine.reports()] == [0, 0]
