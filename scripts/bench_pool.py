"""Time to the first token with a pooled prefix, and what saving it costs. Prints a Markdown table.

Run it from the repository root, on a quiet machine: .venv/bin/python scripts/bench_pool.py
It starts its own redis-server on the loopback address.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from hpu_attn.cli import arguments
from hpu_attn.vllm_plugin.launch import Engine, offline_engine
from hpu_attn.vllm_plugin.translation.pool import transfer_config

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.redis_server import RedisServer

QUESTION_TOKENS = 8  # They follow the prefix, and are always computed.


class Round(NamedTuple):
    cold: float  # seconds to the first token, without the pool's share
    saving: float  # the pool's share: lookup, hashing, and writing every block
    pooled: float
    megabytes: float


@contextmanager
def seconds_in_the_pool() -> Iterator[list[float]]:
    """Saves are synchronous, so timing them is exact where a difference of two runs is noise."""
    from hpu_attn.vllm_plugin.connector import PoolConnector

    spent: list[float] = []

    def timed(hook: Any) -> Any:
        def call(*args: Any) -> Any:
            started = time.perf_counter()
            result = hook(*args)
            spent.append(time.perf_counter() - started)
            return result

        return call

    hooks = ("get_num_new_matched_tokens", "build_connector_meta", "wait_for_save")
    with patch.multiple(PoolConnector, **{h: timed(getattr(PoolConnector, h)) for h in hooks}):
        yield spent


def first_token(engine: Engine, prompt: list[int]) -> tuple[float, list[int]]:
    started = time.perf_counter()
    [completion] = engine.generate([{"prompt_token_ids": prompt}], max_tokens=1, temperature=0)
    return time.perf_counter() - started, completion.token_ids


def one_round(engine: Engine, prefix: int, seed: int) -> Round:
    prompt = random.Random(seed).choices(range(100, 10_000), k=prefix + QUESTION_TOKENS)
    before = engine.pool_counters()
    with seconds_in_the_pool() as spent:
        whole, expected = first_token(engine, prompt)
    pooled, token = first_token(engine, prompt)
    moved = {name: total - before[name] for name, total in engine.pool_counters().items()}
    blocks = len(prompt) // engine.llm.llm_engine.vllm_config.cache_config.block_size
    if token != expected or moved["hit_blocks"] != blocks:
        sys.exit(f"The pool gave token {token} for {expected}, or missed blocks: {moved}.")
    return Round(whole - sum(spent), sum(spent), pooled, moved["saved_bytes"] / 1e6)


def measure(url: str, args: argparse.Namespace) -> list[Round]:
    device = arguments.chosen_device(args)
    engine_arguments = {
        "dtype": "float32" if device == "cpu" else "auto",
        "max_model_len": args.prefix + 2 * QUESTION_TOKENS,
        "max_num_seqs": 1,
        "max_num_batched_tokens": 512,
        "enable_prefix_caching": False,  # So a hit can come only from the store.
        "disable_log_stats": False,
        "kv_transfer_config": transfer_config(url),
    }
    with (
        redirect_stdout(sys.stderr),
        offline_engine(args.model, device, **engine_arguments) as engine,
    ):
        one_round(engine, min(args.prefix, 128), seed=-1000)  # Pays for all that is done once.
        return [one_round(engine, args.prefix, seed) for seed in range(args.rounds)]


def row(store: str, rounds: list[Round]) -> str:
    cold, saving, pooled, megabytes = map(statistics.median, zip(*rounds, strict=True))
    speed_ups = [r.cold / r.pooled for r in rounds]
    return (
        f"| {store} | {cold * 1e3:.0f} | {pooled * 1e3:.0f} | {cold / pooled:.1f}x "
        f"({min(speed_ups):.1f} to {max(speed_ups):.1f}) | {saving * 1e3:.0f} "
        f"| {saving / cold:.1%} | {megabytes:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=arguments.DEFAULT_MODEL)
    parser.add_argument("--prefix", type=arguments.positive, default=2048, help="in tokens")
    parser.add_argument("--rounds", type=arguments.positive, default=3)
    arguments.add_device(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        stores = {"folder": f"{folder}/pool", "Redis": server.url}
        rows = [row(store, measure(url, args)) for store, url in stores.items()]
    print("| Store | Cold, ms | Pooled, ms | Speed-up (range) | Saving, ms | Saving / cold | MB |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
