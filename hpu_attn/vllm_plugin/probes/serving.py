"""Measurements taken on a running engine, for the benchmarks."""

import time
from itertools import pairwise
from typing import NamedTuple

from hpu_attn.vllm_plugin.launch import Engine


class TimedRun(NamedTuple):
    outputs: list[list[int]]
    seconds: float
    first_token_ms: list[float]
    inter_token_ms: list[float]
    host_share: float  # of the decode steps' time: all that our runner does but run the model
    kernel: str
    sliced_share: float  # of the blocks that decodes read: those that the plans did not gather


def timed_run(engine: Engine, prompts: list[list[int]], lengths: list[int]) -> TimedRun:
    """Submit all requests at once, and step the engine until they have their `lengths`."""
    from vllm import SamplingParams

    core = engine.llm.llm_engine
    started = time.perf_counter()
    for i, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
        core.add_request(str(i), {"prompt_token_ids": prompt}, params)
    outputs: list[list[int]] = [[] for _ in prompts]
    arrivals: list[list[float]] = [[] for _ in prompts]
    decode_start = None
    while core.has_unfinished_requests():
        for result in core.step():
            outputs[int(result.request_id)] = list(result.outputs[0].token_ids)
            arrivals[int(result.request_id)].append(1000 * (time.perf_counter() - started))
        if decode_start is None and all(arrivals):
            decode_start = time.perf_counter(), engine.reports()[0]["host_seconds"]
    ended = time.perf_counter()
    report = engine.reports()[0]
    assert decode_start is not None
    return TimedRun(
        outputs,
        ended - started,
        [times[0] for times in arrivals],
        [after - before for times in arrivals for before, after in pairwise(times)],
        (report["host_seconds"] - decode_start[1]) / (ended - decode_start[0]),
        report["kernel"],
        report["counters"]["blocks_sliced"] / report["counters"]["blocks_read"],
    )


def prompt_logprobs(engine: Engine, texts: list[list[int]]) -> list[float]:
    """Of every token but each text's first."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": text} for text in texts]
    results = engine.llm.generate(
        prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False
    )
    return [
        row[token].logprob
        for text, result in zip(texts, results, strict=True)
        for token, row in zip(text[1:], result.prompt_logprobs[1:], strict=True)
    ]
