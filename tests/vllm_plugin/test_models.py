"""Each kind of attention, through vLLM, against transformers."""

import pytest
import torch

from tests.engines import GRAPHS_ON_DEMAND, check_greedy, counters, vllm_metric
from tests.models import (
    GPT2,
    SMOLLM2,
    TINY,
    random_prompts,
    reference_logprobs,
)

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
    ("flag", "chosen"), [("true", "portable"), ("false", "portable"), (None, "fused")]
)
@pytest.mark.parametrize("model", [SMOLLM2, GPT2])
def test_real_models_match_transformers_under_caching_chunking_and_preemption(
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
    from vllm import SamplingParams

    model, prompts = tiny_model(kind), random_prompts([1, 9, 50, 23], shared=17)
    with engine(model, flags) as running:
        check_greedy(running, model, prompts, 16)
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [result] = running.llm.generate({"prompt_token_ids": prompts[2]}, params, use_tqdm=False)
    ours = [
        row[token].logprob
        for token, row in zip(prompts[2][1:], result.prompt_logprobs[1:], strict=True)
    ]
    expected = reference_logprobs(model, prompts[2])[range(len(ours)), prompts[2][1:]]
    torch.testing.assert_close(torch.tensor(ours), expected, atol=2e-3, rtol=0)
