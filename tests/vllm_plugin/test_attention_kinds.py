"""MLA and chunked attention, against transformers."""

import pytest

from tests.attention_kinds import KINDS
from tests.engines import check_greedy, check_prompt_logprobs, greedy, vllm_metric
from tests.models import random_prompts
from tests.pool.pooled import entry_files, pool
from tests.vllm_plugin.test_windows import SLICED

LATENT = "DeepSeek V3 with q_lora_rank"


def model_of(tiny_model, name):
    kind, changes = KINDS[name]
    return tiny_model(kind, **changes)


@pytest.mark.parametrize(
    ("name", "flags"), [*((x, {}) for x in KINDS), (LATENT, SLICED), ("Llama 4", SLICED)]
)
def test_they_match_transformers_under_caching_chunking_and_preemption(
    engine, tiny_model, name, flags
):
    model = model_of(tiny_model, name)
    with engine(model, flags, num_gpu_blocks_override=24 + 4 * (name == "Llama 4")) as running:
        check_greedy(running, model, random_prompts([9, 3, 30, 17, 1, 22], 32), 20)
        check_prompt_logprobs(running, model, *random_prompts([70], seed=1))
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert vllm_metric(running, "vllm:prefix_cache_hits") > 0


@pytest.mark.parametrize("dtype", ["auto", "fp8"])
def test_the_pool_holds_latents_and_nothing_more(engine, tiny_model, tmp_path, dtype):
    model, prompts = model_of(tiny_model, LATENT), random_prompts([41])
    options = {"enable_prefix_caching": False, "kv_cache_dtype": dtype}
    with engine(model, **pool(tmp_path), **options) as running:
        assert greedy(running, prompts, 6) == greedy(running, prompts, 6)
        assert running.pool_counters()["hit_blocks"] == 5
    latents = 2 * 8 * 40 * (1 if dtype == "fp8" else 4)
    sizes = {file.stat().st_size for file in entry_files(tmp_path)}
    assert latents < max(sizes) < latents + 400


@pytest.mark.parametrize(("name", "stages"), [(LATENT, 1), ("Llama 4", 2)])
def test_they_run_on_several_ranks_with_the_pool(engine, tiny_model, tmp_path, name, stages):
    """In two stages, each of Llama 4's two block tables has no layer on one of them."""
    model, prompts = model_of(tiny_model, name), random_prompts([9, 30], 16)
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": stages}
    with engine(model, **pool(tmp_path), **options, enable_prefix_caching=False) as running:
        for _ in range(2):
            check_greedy(running, model, prompts)
        check_prompt_logprobs(running, model, prompts[1])
        assert running.pool_counters()["hit_blocks"] >= 8
