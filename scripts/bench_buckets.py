"""Record a real server, fit buckets to the recording, and count the padding on other requests.

Three servers run a tiny random model on the CPU, with Gaudi 3's profile and the kernel that a card
runs. The first is recorded. The second has the default buckets and the third the fitted ones, and
both get the same new requests. The figures are their counters. Run it from the root of a checkout:
.venv/bin/python -m scripts.bench_buckets
"""

import argparse
import asyncio
import contextlib
import io
import json
import random
import tempfile
from pathlib import Path

import openai
from tabulate import tabulate

from hpu_attn.cli.main import main as hpu_attn
from tests.models import random_prompts, save_tiny_model
from tests.servers import Server, serving

ENGINE = (
    "--skip-tokenizer-init",
    "--dtype=float32",
    "--block-size=128",
    "--num-gpu-blocks-override=4096",
    "--max-model-len=8192",
    "--max-num-seqs=128",
    "--max-num-batched-tokens=2048",
)
FLAGS = {
    "HPU_ATTN_KERNEL": "portable",
    "HPU_ATTN_PROFILE": "gaudi3",
    "VLLM_ENABLE_BUCKETING": "true",
}
COUNTERS = ("tokens", "padding_tokens", "blocks_read", "forward_passes", "late_compilations")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--concurrency", type=int, default=40)
    parser.add_argument("--prefix-len", type=int, default=1500)
    parser.add_argument("--decode-graphs", default="24", help="of the fitted buckets")
    parser.add_argument("--prompt-graphs", default="16", help="of the fitted buckets")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(Path(folder, "model"), max_position_embeddings=8192)
        steps, buckets = f"{folder}/steps.jsonl", f"{folder}/buckets.json"
        serve(model, args, seed=1, HPU_ATTN_RECORD_STEPS=steps)
        budgets = ["--decode-graphs", args.decode_graphs, "--prompt-graphs", args.prompt_graphs]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            hpu_attn(["buckets", "--recording", steps, "--output", buckets, "--json", *budgets])
        costs = json.loads(output.getvalue())["traffic"].values()
        graphs = [sum(phase["graphs"] for phase in by_phase.values()) for by_phase in costs]
        default, expected = serve(model, args, seed=2)
        warmed = {"HPU_ATTN_GRAPHS": "true", "VLLM_FULL_WARMUP": "true"}
        fitted, outputs = serve(model, args, seed=2, VLLM_BUCKETING_FROM_FILE=buckets, **warmed)
    rows = [["graphs", *graphs]]
    rows += [[name, default[name], fitted[name]] for name in COUNTERS]
    print(tabulate(rows, ["", "default", "fitted"], "plain"))
    same = sum(a == b for a, b in zip(expected, outputs, strict=True))
    print(f"{same} of {len(outputs)} requests got the same tokens from both.")


def serve(
    model: str, args: argparse.Namespace, seed: int, **flags: str
) -> tuple[dict[str, int], list[list[int]]]:
    """A server's counters after the requests, and each request's tokens."""
    with serving(model, *ENGINE, flags=FLAGS | flags, command=None) as server:
        outputs = asyncio.run(send(server, model, args, seed))
        return {name: int(server.metric(f"hpu_attn:{name}_total")) for name in COUNTERS}, outputs


async def send(server: Server, model: str, args: argparse.Namespace, seed: int) -> list[list[int]]:
    """A prompt is one of two prefixes and 50 to 600 tokens. An output has 30 to 150."""
    dice = random.Random(seed)
    running = asyncio.Semaphore(args.concurrency)
    prefixes = random_prompts([args.prefix_len] * 2, seed=seed)
    rests = random_prompts([dice.randint(50, 600) for _ in range(args.requests)], seed=seed + 100)

    async def complete(prompt: list[int], length: int) -> list[int]:
        async with running:
            reply = await client.completions.create(
                model=model,
                prompt=prompt,
                max_tokens=length,
                temperature=0,
                extra_body={"ignore_eos": True, "return_token_ids": True},
                timeout=600,
            )
        return list(reply.choices[0].token_ids)

    async with server.client(openai.AsyncOpenAI) as client:
        requests = (complete(dice.choice(prefixes) + x, dice.randint(30, 150)) for x in rests)
        return await asyncio.gather(*requests)


if __name__ == "__main__":
    main()
