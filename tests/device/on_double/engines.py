"""A small vLLM engine on the double."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import torch
from habana_frameworks import machine

from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape
from hpu_attn.engine import runner
from hpu_attn.engine.sampling import Variant, sampler
from hpu_attn.vllm_plugin.launch import offline_engine
from tests.models import random_prompts, reference_logprobs

LIMITS = {"block_size": 8, "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 32}
LIMITS["max_cudagraph_capture_size"] = 4096  # So that lazy mode captures every prompt too.
NO_TOKENIZER = {"skip_tokenizer_init": True}


@contextmanager
def engine_on_double(model, flags=(), **arguments):
    """Gives the engine and its worker."""
    with (
        patch.dict(os.environ, flags),
        offline_engine(model, "hpu", **NO_TOKENIZER | LIMITS | arguments) as engine,
    ):
        yield engine, engine.llm.llm_engine.model_executor.driver_worker.worker


def greedy_sampler_only(logprobs=False):
    """The sampler's other variants take long to compile, and one engine compiles them all."""
    return patch.object(sampler, "graph_variants", lambda config: (Variant(logprobs=logprobs),))


def mixed_buckets_only():
    """A few buckets for these limits, with which `check_mixed_steps` meets each kind of pass."""
    decode = DecodeShape(rows=4, sliced=0, gathered=32)
    buckets = Buckets(
        decode=[decode],
        mixed=[PassShape(12, (decode, DecodeShape(rows=12, sliced=0, gathered=0, shared=9)))],
        cut=[PassShape(32)],
        decode_parts=[decode],
        prompt_parts=[PrefillShape(rows=1, queries=16, context=63)],
    )
    return patch.object(runner, "design_buckets", lambda *_: buckets)


def check_mixed_steps(engine, model):
    """The second prompt's chunks run beside the first one's decodes: in a cut pass, and then whole.

    The steps have 5 + 27 tokens, then 1 + 31, and 1 + 2 + 7. Three plain decodes follow.
    """
    before = engine.reports()[0]["counters"]
    check_outputs(engine, model, random_prompts([5, 60, 7], seed=7), count=4)
    after = engine.reports()[0]["counters"]
    assert after["forward_passes"] - before["forward_passes"] == 6
    assert after["padding_tokens"] - before["padding_tokens"] == 0 + 0 + 2 + 1 + 2 + 2


def count_launches(graph_set):
    """Give a list that gains, for each pass from now on, its cut parts and its launches."""
    run = graph_set.run
    launches = []

    def counting_run(graph, inputs, parts=()):
        before = machine.calls.copy()
        run(graph, inputs, parts)
        ran = machine.calls - before
        if graph.tokens:
            launches.append((len(parts), ran["replayed_recipe"] + ran["compiled_run"]))

    graph_set.run = counting_run
    return launches


def prompt_logprobs(engine, prompt):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    [result] = engine.llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    rows = zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
    return torch.tensor([row[token].logprob for token, row in rows])


def check_logprobs(engine, model, prompts, count=4):
    """The first prompt's own logprobs, and the likeliest after each, are those of transformers.

    Greedy tokens alone can stay right while a layer reads a wrong cache.
    """
    first = prompts[0]
    expected = reference_logprobs(model, first)[range(len(first) - 1), first[1:]]
    torch.testing.assert_close(prompt_logprobs(engine, first), expected, atol=2e-3, rtol=0)
    check_outputs(engine, model, prompts, count)


def check_outputs(engine, model, prompts, count):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=5)
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = engine.llm.generate(inputs, params, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        expected = reference_logprobs(model, [*prompt, *output.token_ids[:-1]])[-count:]
        assert list(output.token_ids) == expected.argmax(1).tolist()
        ids = torch.tensor([list(row) for row in output.logprobs])
        ours = torch.tensor([[x.logprob for x in row.values()] for row in output.logprobs])
        torch.testing.assert_close(ours, expected.gather(1, ids), atol=2e-3, rtol=0)
    return results
