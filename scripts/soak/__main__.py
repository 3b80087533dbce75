"""Soak a real server with mixed requests, cancellations and preemption, on tiny random models.

Every answer is held against transformers, and the server's memory must stay flat. Run it from the
root of a checkout: .venv/bin/python -m scripts.soak
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

import openai
import psutil

from scripts.soak.kinds import KINDS, Deployment
from scripts.soak.traffic import MODEL_NAME
from tests.servers import Server, serving, wait_until

ENGINE = (
    f"--served-model-name={MODEL_NAME}",
    "--dtype=float32",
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


async def send_all(server: Server, requests: list, at_once: int) -> None:
    waiting = iter(requests)

    async def user(client: openai.AsyncOpenAI) -> None:
        for request in waiting:
            await request.send(client)

    async with server.client(openai.AsyncOpenAI) as client:
        await asyncio.gather(*(user(client) for _ in range(at_once)))


def resident_mb(server: Server) -> float:
    parent = psutil.Process(server.process.pid)
    return sum(p.memory_info().rss for p in (parent, *parent.children(recursive=True))) / 2**20


def soak(deployment: Deployment, count: int, at_once: int) -> list[str]:
    """Print what happened, and give the failures."""
    requests = [deployment.request.numbered(number) for number in range(count)]
    memory = []
    arguments = (deployment.model, *ENGINE, *deployment.arguments)
    with serving(*arguments, flags=FLAGS, command=None) as server:
        for share in (requests[: count // 4], requests[count // 4 :]):
            asyncio.run(send_all(server, share, at_once))
            wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
            memory.append(resident_mb(server))
        counters = {name: server.metric(name) for name in deployment.counters}
    wrong = [n for n, request in enumerate(requests) if not request.is_right(deployment.reference)]
    cancelled = sum(bool(request.cancel_after) for request in requests)

    print(f"  {count} requests, {cancelled} cancelled, {len(wrong)} lost or wrong")
    print(f"  {memory[0]:.0f} MiB after a quarter and {memory[1]:.0f} MiB at the end")
    for name, value in counters.items():
        print(f"  {name} {value:.0f}")

    failures = [f"{name} stayed at 0" for name, value in counters.items() if not value]
    if wrong:
        failures.append(f"requests {wrong[:10]} are lost or wrong")
    if memory[1] > memory[0] * (1 + MOST_GROWTH):
        failures.append(f"memory grew by over {MOST_GROWTH:.0%}")
    return failures


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--at-once", type=int, default=32)
    args = parser.parse_args(argv)
    status = 0
    for kind in args.kinds:
        print(kind, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            failures = soak(KINDS[kind](Path(folder)), args.requests, args.at_once)
        for failure in failures:
            print(f"  FAILED: {failure}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
