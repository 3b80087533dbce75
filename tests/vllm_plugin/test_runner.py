"""Graphs, placement, speculation and FP8, on a tiny model in this process."""

import pytest
import torch

from tests.engines import GRAPHS, GRAPHS_ON_DEMAND, check_greedy, counters, greedy, vllm_metric
from tests.models import random_prompts

CROWDED = {"num_gpu_blocks_override": 24}
PROMPTS = random_prompts([3, 40, 1, 22, 9, 30, 5, 14, 2, 35], shared=16)
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 2,
    "prompt_lookup_min": 1,
}


def runner_of(running):
    return running.llm.llm_engine.model_executor.driver_worker.worker.runner


@pytest.mark.parametrize("flag", ["true", "false", "auto"])
def test_graphs_match_transformers_and_nothing_compiles_late(engine, tiny_model, flag, monkeypatch):
    model, flags = tiny_model(), GRAPHS | {"VLLM_CONTIGUOUS_PA": flag}
    with engine(model, flags, **CROWDED) as running:
        runner = runner_of(running)
        for cache in runner.caches.by_layer.values():
            assert not cache.key[: cache.layout.num_slots].any()
            assert not cache.value[: cache.layout.num_slots].any()
        # Only replays can run the model now, and only they can overwrite the poison.
        monkeypatch.setattr(runner.passes._model, "module", None)
        prepare = runner.prepare

        def poison_then_prepare(step):
            runner.passes.results["hidden_states"].fill_(torch.nan)
            prepare(step)

        monkeypatch.setattr(runner, "prepare", poison_then_prepare)
        check_greedy(running, model, PROMPTS, 30)
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert counters(running)["late_compilations"] == 0
        assert counters(running)["padding_tokens"] > 0


def test_requests_that_share_blocks_in_their_first_step_are_right(engine, tiny_model):
    # The second needs one token, of a prefix that the first computes in the same step.
    [prompt] = random_prompts([17])
    with engine(tiny_model(), GRAPHS_ON_DEMAND) as running:
        check_greedy(running, tiny_model(), [prompt, prompt, [*prompt[:16], 5, 6]])
        assert vllm_metric(running, "vllm:prefix_cache_hits") == 32


def test_skipping_warm_up_compiles_on_first_use_and_counts_it(engine, tiny_model):
    with engine(tiny_model(), GRAPHS_ON_DEMAND) as running:
        check_greedy(running, tiny_model(), PROMPTS[:2])
        assert counters(running)["late_compilations"] >= 2


@pytest.mark.parametrize("caching", [True, False])
def test_placement_shortens_the_span_and_changes_no_token(engine, tiny_model, caching):
    model, reads = tiny_model(), {}
    for defrag in ("true", "false"):
        flags = {"VLLM_DEFRAG": defrag, "VLLM_CONTIGUOUS_PA": "true", "HPU_ATTN_KERNEL": "portable"}
        with engine(model, flags, enable_prefix_caching=caching, max_num_seqs=3) as running:
            for _ in range(2):  # The second round hits blocks that were displaced while cached.
                check_greedy(running, model, sorted(PROMPTS, key=len, reverse=True))
            seen = counters(running)
            assert (seen["block_copies"] > 0) == (defrag == "true")
            assert (vllm_metric(running, "vllm:prefix_cache_hits") > 0) == caching
            reads[defrag] = seen["blocks_read"] / seen["blocks_in_use"]
    assert reads["true"] < 1.3
    assert reads["false"] > 1.8


@pytest.mark.parametrize(
    "flags", [{}, GRAPHS_ON_DEMAND | {"VLLM_CONTIGUOUS_PA": "true"}], ids=["eager", "graphs"]
)
def test_speculation_changes_no_token(engine, tiny_model, flags):
    # Small weights make a random model repeat itself, so that many drafts are right.
    model = tiny_model(initializer_range=0.05)
    inputs = [{"prompt_token_ids": prompt} for prompt in PROMPTS[:3]]
    sampling = {"temperature": 0.02, "seed": 5, "presence_penalty": 0.02, "max_tokens": 40}
    with engine(model, flags) as running:
        sampled = running.generate(inputs, **sampling)
    with engine(model, flags, speculative_config=dict(NGRAM), **CROWDED) as running:
        check_greedy(running, model, PROMPTS, 60)
        drafted = vllm_metric(running, "vllm:spec_decode_num_draft_tokens")
        assert 0 < vllm_metric(running, "vllm:spec_decode_num_accepted_tokens") < drafted
        assert running.generate(inputs, **sampling) == sampled


def test_fp8_doubles_the_blocks_and_gives_the_same_tokens_every_way(engine, tiny_model):
    model, blocks, tokens = tiny_model(), {}, []
    memory = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 2**17}
    for cache_dtype in ("auto", "fp8"):
        with engine(model, dtype="bfloat16", kv_cache_dtype=cache_dtype, **memory) as running:
            [cache, _] = runner_of(running).caches.by_layer.values()
            blocks[cache.layout.dtype] = cache.layout.num_blocks
    assert blocks == {torch.bfloat16: 64, torch.float8_e4m3fn: 128}
    for flags in (
        {},
        GRAPHS_ON_DEMAND | {"VLLM_CONTIGUOUS_PA": "true"},
        GRAPHS_ON_DEMAND | {"VLLM_CONTIGUOUS_PA": "false"},
    ):
        with engine(model, flags, kv_cache_dtype="fp8") as running:
            tokens.append(greedy(running, PROMPTS[:4], 8))
    assert tokens[0] == tokens[1] == tokens[2]


def test_a_request_that_vllm_refuses_is_a_value_error(engine, tiny_model):
    with engine(tiny_model()) as running:
        with pytest.raises(ValueError, match="128"):
            greedy(running, random_prompts([200]), 1)
        with pytest.raises(ValueError, match="top_p"):
            running.generate([{"prompt_token_ids": [5]}], top_p=3)
        check_greedy(running, tiny_model(), PROMPTS[:1])
