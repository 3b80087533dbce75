"""Drafters in vLLM's engine on the Gaudi device layer."""

import pytest
from habana_frameworks import machine

from tests.device.on_double.engines import engine_on_double, greedy_sampler_only
from tests.drafters import check_acceptance, draft_metrics, save_head, speculation
from tests.engines import check_greedy
from tests.models import random_prompts, save_tiny_model

[PROMPT] = random_prompts([35])
OPTIONS = {"dtype": "float32", "kv_cache_memory_bytes": 2**19, "disable_log_stats": False}
OPTIONS["enable_prefix_caching"] = False
ON_DEMAND = {"VLLM_SKIP_WARMUP": "true"}
WARMED = {"VLLM_FULL_WARMUP": "true", "HPU_ATTN_DECODE_GRAPHS": "2", "HPU_ATTN_PROMPT_GRAPHS": "2"}


@pytest.mark.parametrize("name", ["EAGLE-3", "DeepSeek V3", "Qwen3.5"])
def test_graphs_accept_the_drafts_that_the_oracle_has_right(tmp_path, name):
    head = save_head(tmp_path, name)
    with engine_on_double(head.model, ON_DEMAND, **OPTIONS, **head.arguments) as (engine, _):
        check_acceptance(engine, head, PROMPT, count=16)
    assert not machine.eager_nodes
    assert not machine.copied_inputs


if machine.lazy:

    def test_a_warmed_head_compiles_nothing_later(tmp_path):
        head = save_head(tmp_path, "Qwen3.5")
        with engine_on_double(head.model, WARMED, **OPTIONS, **head.arguments) as (engine, _):
            check_acceptance(engine, head, PROMPT, count=16)
            check_greedy(engine, head.model, random_prompts([35, 3, 9]), count=13)

    def test_two_ranks_accept_the_drafts_that_the_oracle_has_right(tmp_path):
        from hpu_attn.vllm_plugin.worker import Worker
        from tests.device.on_double.ranks import two_ranks_on_double

        head = save_head(tmp_path, "EAGLE-3")
        flags = ON_DEMAND | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
        with two_ranks_on_double(head.model, Worker, flags, **OPTIONS, **head.arguments) as engine:
            check_acceptance(engine, head, PROMPT, count=16)


def test_a_warmed_draft_model_compiles_nothing_later(tmp_path):
    model = save_tiny_model(tmp_path, num_hidden_layers=1)
    arguments = OPTIONS | speculation("draft_model", model)
    with greedy_sampler_only(), engine_on_double(model, WARMED, **arguments) as (engine, _):
        check_greedy(engine, model, random_prompts([35, 3, 9]), count=13)
        metrics = draft_metrics(engine)
    assert metrics["accepted_tokens"] == metrics["draft_tokens"] > 0
    assert not machine.eager_nodes
    assert not machine.copied_inputs
