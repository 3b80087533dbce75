"""Run SmolLM2 on the CPU's kernels and on the double of a Gaudi, and hold it against transformers.

In each mode, `generate` and `serve` must give transformers' tokens in float32. In bfloat16 the
perplexity must be within 1% of transformers' own, through prefill and through decode. It takes some
minutes for each mode: python -m scripts.check_real_model [MODE ...]
"""

import argparse
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hpu_attn.tools.bench.serving import text_tokens
from hpu_attn.vllm_plugin.launch import offline_engine
from hpu_attn.vllm_plugin.probes.serving import prompt_logprobs
from tests.doubles.processes import DOUBLES
from tests.models import SMOLLM2, assert_greedy
from tests.servers import STAY_LOCAL, serving

ON_DOUBLE = {
    "PYTHONPATH": os.pathsep.join([str(DOUBLES / "startup"), str(DOUBLES.parents[1])]),
    "HABANA_DOUBLE_MIB": "2048",
    "HABANA_DOUBLE_GENERATION": "3",
    "HPU_ATTN_DECODE_GRAPHS": "2",
    "HPU_ATTN_PROMPT_GRAPHS": "2",
    "VLLM_FULL_WARMUP": "true",
}
MODES = {
    "fused": {"HPU_ATTN_DEVICE": "cpu", "HPU_ATTN_KERNEL": "fused"},
    "portable": {"HPU_ATTN_DEVICE": "cpu", "HPU_ATTN_KERNEL": "portable"},
    "compile": ON_DOUBLE | {"HPU_ATTN_DEVICE": "hpu", "PT_HPU_LAZY_MODE": "0"},
    "lazy": ON_DOUBLE | {"HPU_ATTN_DEVICE": "hpu", "PT_HPU_LAZY_MODE": "1"},
}
PROMPTS, COUNT = ["The capital of France is", "One night the lighthouse keeper " * 8], 8
TEXTS, LENGTH = 12, 160


def check_tokens() -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    options = ["--dtype", "float32", "--max-model-len", "256"]
    command = [sys.executable, "-m", "hpu_attn", "generate", *PROMPTS, *options, "--json"]
    result = json.loads(subprocess.check_output([*command, "--max-tokens", str(COUNT)]))
    assert_greedy(SMOLLM2, prompts, [x["token_ids"] for x in result["outputs"]], COUNT)
    limits = "--max-num-seqs 4 --max-num-batched-tokens 32 --kv-cache-memory-bytes 100000000"
    with serving(SMOLLM2, *options, *limits.split()) as server:
        reply = server.client().completions.create(
            model=SMOLLM2,
            prompt=PROMPTS,
            max_tokens=COUNT,
            temperature=0,
            extra_body={"return_token_ids": True},
        )
    assert_greedy(SMOLLM2, prompts, [choice.token_ids for choice in reply.choices], COUNT)


def perplexities(texts: list[list[int]], cache_dtype: str) -> dict[str, float]:
    limits = {"max_model_len": LENGTH + 1, "max_num_seqs": TEXTS, "max_num_batched_tokens": 128}
    cache = {"kv_cache_dtype": cache_dtype, "kv_cache_memory_bytes": 2**27}
    device, values = os.environ["HPU_ATTN_DEVICE"], {}
    with offline_engine(SMOLLM2, device, dtype="bfloat16", **limits, **cache) as engine:
        scheduling = engine.llm.llm_engine.vllm_config.scheduler_config
        for phase, longest_chunk in (("prefill", 0), ("decode", 1)):
            scheduling.long_prefill_token_threshold = longest_chunk
            logprobs = prompt_logprobs(engine, texts)
            values[phase] = math.exp(-sum(logprobs) / len(logprobs))
        counters = engine.reports()[0]["counters"]
    assert counters["gather"] + counters["contiguous"] >= LENGTH - 1
    return values


@torch.inference_mode()
def reference_perplexity(texts: list[list[int]]) -> float:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    losses = [model(ids, labels=ids).loss for ids in torch.tensor(texts)[:, None]]
    return math.exp(torch.stack(losses).mean())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", metavar="MODE", help=f"default: {' '.join(MODES)}")
    parser.add_argument("--fp8", action="store_true", help="only show an FP8 cache's perplexity")
    options = parser.parse_args()
    if unknown := set(options.modes) - set(MODES):
        parser.error(f"Mode {unknown.pop()!r} is not one of {', '.join(MODES)}.")
    tokens = text_tokens(SMOLLM2, TEXTS * LENGTH)
    texts = [tokens[i * LENGTH : (i + 1) * LENGTH] for i in range(TEXTS)]
    expected, missed = reference_perplexity(texts), False
    print(f"transformers: perplexity {expected:.3f}", flush=True)
    for mode in options.modes or MODES:
        with (
            tempfile.TemporaryDirectory() as recipes,
            patch.dict(os.environ, MODES[mode] | STAY_LOCAL, XDG_CACHE_HOME=recipes),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart,
        ):
            if not options.fp8:
                check_tokens()
                print(f"{mode}: generate and serve give transformers' tokens", flush=True)
            values = apart.submit(perplexities, texts, "fp8" if options.fp8 else "auto").result()
        for phase, value in values.items():
            print(f"{mode}, {phase}: {value:.3f} ({value / expected - 1:+.2%})", flush=True)
            missed |= abs(value / expected - 1) > 0.01 and not options.fp8
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
