"""Small conveniences over a running engine."""

import torch

from tests.models import assert_greedy, reference_logprobs

# Few and small, since tracing takes a while.
GRAPHS = {
    "HPU_ATTN_GRAPHS": "true",
    "HPU_ATTN_KERNEL": "portable",
    "HPU_ATTN_DECODE_GRAPHS": "4",
    "HPU_ATTN_PROMPT_GRAPHS": "2",
    "VLLM_FULL_WARMUP": "true",
}
# For tests that are not about warm-up: only the graphs that they use are traced.
GRAPHS_ON_DEMAND = GRAPHS | {"VLLM_SKIP_WARMUP": "true", "VLLM_FULL_WARMUP": "false"}


def greedy(engine, prompts, count):
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    completions = engine.generate(inputs, temperature=0, max_tokens=count, ignore_eos=True)
    return [completion.token_ids for completion in completions]


def check_greedy(engine, model, prompts, count=12):
    assert_greedy(model, prompts, greedy(engine, prompts, count), count)


def check_prompt_logprobs(engine, model, prompt):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [result] = engine.llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    rows = zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
    ours = [row[token].logprob for token, row in rows]
    expected = reference_logprobs(model, prompt)[range(len(ours)), prompt[1:]]
    torch.testing.assert_close(torch.tensor(ours), expected, atol=2e-3, rtol=0)


def counters(engine):
    return engine.reports()[0]["counters"]


def vllm_metric(engine, name):
    return sum(metric.value for metric in engine.llm.get_metrics() if metric.name == name)
