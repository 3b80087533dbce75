"""End to end through vLLM: speed beside transformers, and what an FP8 cache costs in quality."""

import math
import multiprocessing
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import Any, TypeVar

import torch

from hpu_attn.tools.bench.harness import Harness, WrongResultError, flags, summarise
from hpu_attn.tools.bench.results import Row
from hpu_attn.vllm_plugin.launch import offline_engine
from hpu_attn.vllm_plugin.probes.serving import TimedRun, prompt_logprobs, timed_run

_Result = TypeVar("_Result")
# Each engine's kernel and path. Only the portable kernel has two ways to read: the CPU's default,
# the fused one, reads in place on either path. An empty flag counts as unset.
_ENGINES = {
    "VLLM_CONTIGUOUS_PA=false": ("portable", "false"),
    "VLLM_CONTIGUOUS_PA=true": ("portable", "true"),
    "default": ("", ""),
}


def serving(harness: Harness) -> Iterator[Row]:
    """Greedy requests sent at once: by each path of the portable kernel, and by default."""
    generator = random.Random(0)
    count, longest = (4, 32) if harness.quick else (32, 256)
    stream = iter(text_tokens(harness.model, count * longest))
    prompts = [[next(stream) for _ in range(generator.randint(16, longest))] for _ in range(count)]
    lengths = [generator.randint(16, longest // 2) for _ in range(count)]
    device = harness.device.torch_device.type
    baseline = None
    case = {"model": harness.model, "requests": count}
    case |= {"prompt_tokens": sum(map(len, prompts)), "output_tokens": sum(lengths)}
    if harness.on_cpu:
        expected, baseline = _apart(_transformers, harness.model, prompts, lengths)
        speed = {"tokens_per_s": sum(lengths) / baseline}
        yield Row({"engine": "transformers"} | case, figures=speed)
    for engine, (kernel, path) in _ENGINES.items():
        with flags(HPU_ATTN_KERNEL=kernel, VLLM_CONTIGUOUS_PA=path):
            run = _apart(_ours, harness.model, device, prompts, lengths)
        figures = {"tokens_per_s": sum(lengths) / run.seconds, "sliced_share": run.sliced_share}
        if baseline:
            if run.outputs != expected:
                raise WrongResultError(
                    f"The tokens of the engine {engine!r} are not transformers'."
                )
            figures |= {"speed_up": baseline / run.seconds, "host_share": run.host_share}
        ms = {
            "first_token": summarise(run.first_token_ms),
            "inter_token": summarise(run.inter_token_ms),
        }
        yield Row({"engine": engine, "kernel": run.kernel} | case, ms, figures)


def perplexity(harness: Harness) -> Iterator[Row]:
    """A bfloat16 model on Python's language reference, with a bfloat16 and an FP8 cache."""
    count, length = (2, 64) if harness.quick else (8, 512)
    tokens = text_tokens(harness.model, count * length)
    texts = [tokens[i * length : (i + 1) * length] for i in range(count)]
    device = harness.device.torch_device.type
    values = {}
    for dtype in ("bfloat16", "fp8"):
        values[dtype] = _apart(_perplexity, harness.model, device, dtype, texts)
        figures = {
            "perplexity": values[dtype],
            "percent_above": 100 * (values[dtype] / values["bfloat16"] - 1),
        }
        yield Row({"cache": dtype, "model": harness.model, "tokens": len(tokens)}, figures=figures)


def _apart(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """In a new process, so that each engine starts alike and gives its card back."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (torch.get_num_threads(),)) as pool:
        return pool.submit(function, *arguments).result()


def text_tokens(model: str, count: int) -> list[int]:
    from transformers import AutoTokenizer

    text = "\n".join(topics[name] for name in ("execmodel", "objects", "types", "compound"))
    return AutoTokenizer.from_pretrained(model).encode(text, verbose=False)[:count]


def _ours(model: str, device: str, prompts: list[list[int]], lengths: list[int]) -> TimedRun:
    limits = {"max_model_len": 512, "max_num_seqs": len(prompts), "max_num_batched_tokens": 1024}
    with offline_engine(
        model, device, dtype="float32" if device == "cpu" else "auto", **limits
    ) as engine:
        timed_run(engine, [prompts[0][::-1]], [2])
        return timed_run(engine, prompts, lengths)


def _transformers(
    model: str, prompts: list[list[int]], lengths: list[int]
) -> tuple[list[list[int]], float]:
    from transformers import AutoModelForCausalLM, StoppingCriteriaList

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
    options = {"do_sample": False, "pad_token_id": 0}
    network.generation_config.eos_token_id = None
    network.generate(ids[:1, -4:], max_new_tokens=2, **options)
    ends = StoppingCriteriaList(
        [lambda so_far, _, **__: so_far.shape[1] - width >= torch.tensor(lengths)]
    )
    started = time.perf_counter()
    output = network.generate(
        ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=max(lengths),
        stopping_criteria=ends,
        **options,
    )
    seconds = time.perf_counter() - started
    return [
        row[width : width + n] for row, n in zip(output.tolist(), lengths, strict=True)
    ], seconds


def _perplexity(model: str, device: str, cache_dtype: str, texts: list[list[int]]) -> float:
    limits = {"max_model_len": len(texts[0]) + 1, "max_num_seqs": len(texts)}
    with offline_engine(
        model, device, dtype="bfloat16", kv_cache_dtype=cache_dtype, **limits
    ) as engine:
        logprobs = prompt_logprobs(engine, texts)
    return math.exp(-sum(logprobs) / len(logprobs))
