"""Serves SmolLM2-135M on the CPU, by our server and by llama.cpp's, and compares their speeds.

Both have the same bfloat16 weights and threads, and the clients run on the same machine. The
servers take turns, and each round has new prompts. The exit status is 1 if their answers differ.
It needs `pip install gguf`. Run it from the root of a checkout:
.venv/bin/python -m scripts.bench_llama_cpp /path/to/llama-server
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import aiohttp
from huggingface_hub import snapshot_download
from tabulate import tabulate

from hpu_attn.tools.bench.serving import text_tokens
from scripts.gguf_llama import write_gguf
from tests.servers import Server, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = "hpu_attn"
PEER = "llama.cpp"
MOST_STREAMS = 16
CONTEXT = 1280
OWN_TOKENS = 32
OUTPUT_TOKENS = 128
# In bfloat16 two answers part at the first near tie, so only most of them can begin alike.
COMPARED_CHARACTERS = 8
LEAST_ALIKE = 0.8


class Load(NamedTuple):
    streams: int
    prefix_tokens: int = 0
    is_prefix_known: bool = False  # whether the server has just served as many requests with it


LOADS = {
    "one stream": Load(1),
    "16 streams": Load(MOST_STREAMS),
    "16 on a new prefix": Load(MOST_STREAMS, 1024),
    "16 on a known prefix": Load(MOST_STREAMS, 1024, is_prefix_known=True),
}


async def complete(client: aiohttp.ClientSession, url: str, prompt: list[int]) -> str:
    request = {"model": MODEL, "prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0}
    request |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    async with client.post(f"{url}/v1/completions", json=request) as response:
        lines = [line async for line in response.content if line.startswith(b"data: {")]
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
    if (count := events[-1]["usage"]["completion_tokens"]) != OUTPUT_TOKENS:
        raise SystemExit(f"An answer has {count} tokens, not {OUTPUT_TOKENS}.")
    return "".join(choice["text"] for event in events for choice in event["choices"])


async def timed(server: Server, prompts: list[list[int]]) -> tuple[float, list[str]]:
    """Send the prompts at once. Give the output tokens a second, and the answers."""
    async with aiohttp.ClientSession(raise_for_status=True) as client:
        started = time.perf_counter()
        answers = await asyncio.gather(*(complete(client, server.url, x) for x in prompts))
        return len(prompts) * OUTPUT_TOKENS / (time.perf_counter() - started), answers


def passage(text: list[int], length: int, generator: random.Random) -> list[int]:
    start = generator.randrange(len(text) - length)
    return text[start : start + length]


def start_servers(stack: ExitStack, llama_server: str, threads: int) -> dict[str, Server]:
    weights = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.gguf"
    write_gguf(Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])), weights)
    flags = {"OMP_NUM_THREADS": str(threads)}
    ours = serving(MODEL, "--max-model-len", str(CONTEXT), flags=flags)
    arguments = ["--model", str(weights), "--threads", str(threads), "--offline"]
    arguments += ["--parallel", str(MOST_STREAMS), "--ctx-size", str(MOST_STREAMS * CONTEXT)]
    arguments += ["--flash-attn", "on"]  # It is slower without, and with --kv-unified.
    peer = serving(*arguments, flags=flags, command=[llama_server])
    return {OURS: stack.enter_context(ours), PEER: stack.enter_context(peer)}


def race(servers: dict[str, Server], rounds: int) -> tuple[dict[str, dict[str, float]], float]:
    """Give each load's median speed by server, and the share of answers that begin as ours do."""
    text = text_tokens(MODEL, 20_000)
    generator = random.Random(0)
    speeds = {load: {name: [] for name in servers} for load in LOADS}
    alike = []
    for server in servers.values():
        asyncio.run(timed(server, [text[:OWN_TOKENS]]))
    for _ in range(rounds):
        for label, load in LOADS.items():
            if not load.is_prefix_known:
                prefix = passage(text, load.prefix_tokens, generator)
            prompts = [prefix + passage(text, OWN_TOKENS, generator) for _ in range(load.streams)]
            starts = {}
            for name, server in servers.items():
                speed, answers = asyncio.run(timed(server, prompts))
                speeds[label][name].append(speed)
                starts[name] = [answer[:COMPARED_CHARACTERS] for answer in answers]
                print(f"{label}, {name}: {speed:.0f} tokens/s", file=sys.stderr)
            alike += [a == b for a, b in zip(starts[OURS], starts[PEER], strict=True)]
    medians = {
        label: {name: statistics.median(own) for name, own in by_server.items()}
        for label, by_server in speeds.items()
    }
    return medians, statistics.mean(alike)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="llama.cpp's program of that name")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    threads = len(os.sched_getaffinity(0))
    with ExitStack() as stack:
        speeds, alike = race(start_servers(stack, args.llama_server, threads), args.rounds)
    rows = []
    for label, by_server in speeds.items():
        rows.append({"tokens/s": label, **by_server, "ratio": by_server[OURS] / by_server[PEER]})
    print(tabulate(rows, "keys", "github", floatfmt=["", ".0f", ".0f", ".2f"]))
    print(f"\nOn {threads} threads. {alike:.0%} of llama.cpp's answers begin as ours do.")
    return int(alike < LEAST_ALIKE)


if __name__ == "__main__":
    sys.exit(main())
