"""Each kind of attention, through vLLM, against transformers."""

import pytest

from hpu_attn.vllm_plugin.versions import since
from tests.engines import (
    GRAPHS_ON_DEMAND,
    check_greedy,
    check_prompt_logprobs,
    counters,
    vllm_metric,
)
from tests.families import FAMILIES
from tests.models import GPT2, SMOLLM2, TINY, random_prompts

STORY = (
    "The lighthouse keeper climbed the stairs every evening at dusk, trimmed the wick, wound the "
    "clockwork and wrote the weather in his log."
)
ENDINGS = [
    " One night",
    " His daughter, who had never seen the mainland, asked",
    " In 1911,",
    " But",
]


@pytest.mark.parametrize(
    ("model", "flag", "chosen"),
    [(SMOLLM2, "true", "portable"), (GPT2, "false", "portable"), (SMOLLM2, None, "fused")],
)
def test_a_real_model_matches_transformers_under_caching_chunking_and_preemption(
    engine, model, flag, chosen
):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = [tokenizer.encode(STORY + ending) for ending in ENDINGS]
    flags = {"HPU_ATTN_KERNEL": chosen} | ({"VLLM_CONTIGUOUS_PA": flag} if flag else {})
    limits = {"max_model_len": 64, "max_num_batched_tokens": 24, "num_gpu_blocks_override": 12}
    with engine(model, flags, **limits) as running:
        check_greedy(running, model, prompts, 14)
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert vllm_metric(running, "vllm:prefix_cache_hits") > 0
        assert running.reports()[0]["kernel"] == chosen
        if flag:
            steps = counters(running)
            assert (steps["contiguous"] > 0, steps["gather"] > 0) == (
                flag == "true",
                flag == "false",
            )


@pytest.mark.parametrize(
    "flags",
    [{}, GRAPHS_ON_DEMAND | {"VLLM_CONTIGUOUS_PA": "true"}],
    ids=["fused", "portable-graphs"],
)
@pytest.mark.parametrize("kind", TINY)
def test_architectures_match_transformers(engine, tiny_model, kind, flags):
    check_model(engine, tiny_model(kind), flags)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_dense_family_that_vllm_still_has_matches_transformers(engine, tiny_model, family):
    kind, changes = FAMILIES[family]
    model = tiny_model(kind, uneven=True, **changes)
    if since("0.30") and family == "MPT":
        with pytest.raises(ValueError, match=r"MptForCausalLM was supported in vLLM until v0\.28"):
            check_model(engine, model)
        return
    check_model(engine, model)


# Granite and Gemma 3 have scales of their own, which vLLM sets only in the forward pass.
@pytest.mark.parametrize(
    ("kind", "changes", "flags"),
    [
        ("llama", {}, {}),
        (*FAMILIES["Gemma 3"], {}),
        ("ministral3", {"head_dim": 16}, {}),
        ("granite", FAMILIES["Granite"][1] | {"logits_scaling": 1.0}, GRAPHS_ON_DEMAND),
    ],
    ids=["llama", "gemma3", "ministral3", "granite-graphs"],
)
def test_models_run_by_transformers_code_match_it(engine, tiny_model, kind, changes, flags):
    check_model(engine, tiny_model(kind, **changes), flags, model_impl="transformers")


def check_model(engine, model, flags=(), **arguments):
    prompts = random_prompts([1, 9, 50, 23], shared=17)
    with engine(model, flags, **arguments) as running:
        check_greedy(running, model, prompts, 16)
        check_prompt_logprobs(running, model, prompts[2])
