"""Soak a real server with mixed requests, cancellations and preemption, on a tiny random model.

Every token is held against transformers, and the server's memory must stay flat. Run it from the
root of a checkout: .venv/bin/python -m scripts.soak
"""

import argparse
import asyncio
import random
import sys
import tempfile
from dataclasses import dataclass, field

import openai
import psutil

from tests.models import random_prompts, reference_logprobs, save_tiny_model
from tests.servers import Server, serving, wait_until

ENGINE = (
    "--skip-tokenizer-init",
    "--dtype=float32",
    "--block-size=8",
    "--num-gpu-blocks-override=120",
    "--max-num-seqs=32",
    "--max-num-batched-tokens=128",
)
# The program that a Gaudi runs, with block moves, where any late compilation is an error.
FLAGS = {
    "HPU_ATTN_KERNEL": "portable",
    "HPU_ATTN_GRAPHS": "true",
    "HPU_ATTN_PROFILE": "gaudi3",
    "HPU_ATTN_DECODE_GRAPHS": "6",
    "HPU_ATTN_PROMPT_GRAPHS": "3",
    "VLLM_FULL_WARMUP": "true",
}
MOST_GROWTH = 0.03
TOP_K = 3


@dataclass
class Request:
    prompt: list[int]
    length: int
    sampled: bool
    stream: bool
    cancel_after: int | None
    output: list[int] = field(default_factory=list)

    @classmethod
    def numbered(cls, number: int) -> "Request":
        dice = random.Random(number)
        [prefix] = random_prompts([dice.choice([0, 24, 64])], seed=number % 5)
        [rest] = random_prompts([dice.randint(1, 100)], seed=1000 + number)
        length, kind = dice.randint(1, 80), dice.random()
        cancel_after = dice.randint(1, length) if kind < 0.15 else None
        return cls(prefix + rest, length, dice.random() < 0.3, kind < 0.5, cancel_after)

    async def send(self, client: openai.AsyncOpenAI, model: str) -> None:
        reply = await client.completions.create(
            model=model,
            prompt=self.prompt,
            max_tokens=self.length,
            temperature=float(self.sampled),
            seed=self.length if self.length % 2 else None,
            stream=self.stream,
            extra_body={"ignore_eos": True, "return_token_ids": True, "top_k": TOP_K},
        )
        if not self.stream:
            self.output = reply.choices[0].token_ids
            return
        async with reply:
            async for chunk in reply:
                self.output += chunk.choices[0].token_ids
                if self.cancel_after and len(self.output) >= self.cancel_after:
                    return

    def is_right(self, model: str) -> bool:
        if not (self.cancel_after or self.length) <= len(self.output) <= self.length:
            return False
        logprobs = reference_logprobs(model, self.prompt + self.output[:-1])[len(self.prompt) - 1 :]
        least = logprobs.topk(TOP_K if self.sampled else 1).values[:, -1]
        # Among so many tokens, a few tie to within float32's rounding.
        return bool((logprobs[range(len(self.output)), self.output] >= least - 1e-3).all())


async def send_all(server: Server, model: str, requests: list[Request], at_once: int) -> None:
    waiting = iter(requests)

    async def user(client: openai.AsyncOpenAI) -> None:
        for request in waiting:
            await request.send(client, model)

    async with server.client(openai.AsyncOpenAI) as client:
        await asyncio.gather(*(user(client) for _ in range(at_once)))


def resident_mb(server: Server) -> float:
    parent = psutil.Process(server.process.pid)
    return sum(p.memory_info().rss for p in (parent, *parent.children(recursive=True))) / 2**20


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--at-once", type=int, default=32)
    args = parser.parse_args(argv)
    requests = [Request.numbered(number) for number in range(args.requests)]
    with tempfile.TemporaryDirectory() as folder:
        model, memory = save_tiny_model(folder), []
        with serving(model, *ENGINE, flags=FLAGS) as server:
            for share in (requests[: len(requests) // 4], requests[len(requests) // 4 :]):
                asyncio.run(send_all(server, model, share, args.at_once))
                wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
                memory.append(resident_mb(server))
            preemptions = server.metric("vllm:num_preemptions_total")
            copies = server.metric("hpu_attn:block_copies_total")
        wrong = [number for number, request in enumerate(requests) if not request.is_right(model)]
    print(
        f"{len(requests)} requests, {sum(bool(r.cancel_after) for r in requests)} cancelled, "
        f"{len(wrong)} lost or wrong; {preemptions:.0f} preemptions, {copies:.0f} block copies; "
        f"{memory[0]:.0f} MiB after a quarter and {memory[1]:.0f} MiB at the end"
    )
    failures = {
        f"requests {wrong[:10]} are lost or wrong": wrong,
        "nothing was preempted": not preemptions,
        "no block was moved": not copies,
        f"memory grew by over {MOST_GROWTH:.0%}": memory[1] > memory[0] * (1 + MOST_GROWTH),
    }
    for failure in filter(failures.get, failures):
        print(f"FAILED: {failure}")
    return int(any(failures.values()))


if __name__ == "__main__":
    sys.exit(main())
