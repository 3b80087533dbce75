"""Measures the KV pool, and prints Markdown tables.

  prefix   the time to the first token with a pooled prefix, and what saving it costs
  latency  the inter-token latency of other requests, beside a store that answers late
  writes   a write's cost in a full store, by its number of entries

Run it from the repository root, on a quiet machine: .venv/bin/python scripts/bench_pool.py
It starts its own redis-server on the loopback address.
"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from tabulate import tabulate

from hpu_attn.cli import arguments
from hpu_attn.pool.address import parse_address
from hpu_attn.pool.connection import connect
from hpu_attn.pool.directory import DirectoryStore
from hpu_attn.vllm_plugin.launch import Engine, offline_engine
from hpu_attn.vllm_plugin.translation.pool import transfer_config

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.redis_server import RedisServer, free_port

QUESTION_TOKENS = 8  # They follow the prefix, and are always computed.
DECODERS, DECODED_TOKENS, STEPS_BETWEEN_ARRIVALS, ARRIVING_PREFIX = 4, 100, 25, 512
ENTRY_BYTES, ENTRIES_PER_WRITE, TIMED_WRITES = 256, 4, 300


def table(rows: list[dict[str, str]]) -> None:
    print(tabulate(rows, "keys", "github", disable_numparse=True), end="\n\n", flush=True)


@contextmanager
def pooled_engine(url: str, args: argparse.Namespace, **limits: int) -> Iterator[Engine]:
    device = arguments.chosen_device(args)
    options = {
        "dtype": "float32" if device == "cpu" else "auto",
        "max_num_batched_tokens": 512,
        "enable_prefix_caching": False,  # So a hit can come only from the store.
        "disable_log_stats": False,
        "kv_transfer_config": transfer_config(url),
    }
    with redirect_stdout(sys.stderr), offline_engine(args.model, device, **options | limits) as x:
        yield x


def random_prompt(seed: object, tokens: int) -> list[int]:
    return random.Random(str(seed)).choices(range(100, 10_000), k=tokens)


# A pooled prefix


class Round(NamedTuple):
    cold: float  # seconds to the first token, without the pool's share
    saving: float  # the pool's share: on the engine's thread, and the wait for the last saves
    pooled: float
    megabytes: float


@contextmanager
def seconds_in_the_pool() -> Iterator[list[float]]:
    """Timing the hooks is exact, where a difference of two runs is noise."""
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
    prompt = random_prompt(seed, prefix + QUESTION_TOKENS)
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
    longest = args.prefix + 2 * QUESTION_TOKENS
    with pooled_engine(url, args, max_model_len=longest, max_num_seqs=1) as engine:
        one_round(engine, min(args.prefix, 128), seed=-1000)  # Pays for all that is done once.
        return [one_round(engine, args.prefix, seed) for seed in range(args.rounds)]


def row(store: str, rounds: list[Round]) -> dict[str, str]:
    cold, saving, pooled, megabytes = map(statistics.median, zip(*rounds, strict=True))
    speed_ups = [r.cold / r.pooled for r in rounds]
    return {
        "Store": store,
        "Cold, ms": f"{cold * 1e3:.0f}",
        "Pooled, ms": f"{pooled * 1e3:.0f}",
        "Speed-up (range)": f"{cold / pooled:.1f}x ({min(speed_ups):.1f} to {max(speed_ups):.1f})",
        "Saving, ms": f"{saving * 1e3:.0f}",
        "Saving / cold": f"{saving / cold:.1%}",
        "MB": f"{megabytes:.0f}",
    }


def prefix(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        stores = {"folder": f"{folder}/pool", "Redis": server.url}
        rows = [row(store, measure(url, args)) for store, url in stores.items()]
    table(rows)


# Inter-token latency


def relay(port: int, server_port: int, delay: Any, ready: Any) -> None:
    """Passes Redis's traffic on, and each piece of a reply `delay.value` seconds late."""

    async def pipe(reader: Any, writer: Any, is_reply: bool) -> None:
        pieces: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def send() -> None:
            while (piece := await pieces.get())[1]:
                await asyncio.sleep(piece[0] - time.monotonic())
                writer.write(piece[1])
            writer.close()

        sending = asyncio.create_task(send())
        with suppress(ConnectionError):
            while data := await reader.read(2**20):
                pieces.put_nowait((time.monotonic() + is_reply * delay.value, data))
        pieces.put_nowait((0, b""))
        await sending

    async def serve(reader: Any, writer: Any) -> None:
        replies, commands = await asyncio.open_connection("127.0.0.1", server_port, limit=2**20)
        await asyncio.gather(pipe(reader, commands, False), pipe(replies, writer, True))

    async def run() -> None:
        server = await asyncio.start_server(serve, "127.0.0.1", port, limit=2**20)
        ready.set()
        await server.serve_forever()

    asyncio.run(run())


def token_gaps(engine: Engine, seed: str, arriving: list[int] | None) -> list[float]:
    """Of requests that decode and save their blocks, while pooled prompts arrive beside them."""
    from vllm import SamplingParams

    def add(id: str, prompt: list[int], tokens: int) -> None:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        core.add_request(id, {"prompt_token_ids": prompt}, params)

    core, times = engine.llm.llm_engine, []
    for i in range(DECODERS):  # They fill their blocks at different steps.
        add(f"{seed} {i}", random_prompt((seed, i), 4 + 7 * i), DECODED_TOKENS + 5)
    while core.has_unfinished_requests():
        if any(output.request_id == f"{seed} 0" for output in core.step()):
            times.append(time.perf_counter())
            due = len(times) % STEPS_BETWEEN_ARRIVALS == 3 and len(times) < DECODED_TOKENS
            if arriving and due:
                add(f"{seed} arrival {len(times)}", arriving, 1)
    return [later - earlier for earlier, later in pairwise(times[2 : DECODED_TOKENS + 3])]


def latency(args: argparse.Namespace) -> None:
    context, port = multiprocessing.get_context("spawn"), free_port()
    delay, ready = context.Value("d", 0.0), context.Event()
    arriving, late = random_prompt("arriving", ARRIVING_PREFIX + 1), f"{args.delay} ms"
    cases = [("at once", None), ("at once", arriving), (late, arriving)]
    gaps: list[list[list[float]]] = [[] for _ in cases]
    with ExitStack() as stack:
        server = stack.enter_context(
            RedisServer(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        process = context.Process(target=relay, args=(port, server.port, delay, ready))
        process.start()
        stack.callback(process.kill)
        ready.wait()
        limits = {"max_model_len": 2 * ARRIVING_PREFIX, "max_num_seqs": 2 * DECODERS}
        engine = stack.enter_context(pooled_engine(f"redis://127.0.0.1:{port}", args, **limits))
        for _ in range(2):
            first_token(engine, arriving)
        per_load = engine.pool_counters()["hit_blocks"]
        for turn in range(args.rounds):
            for i, (answers, prompt) in enumerate(cases):
                delay.value = args.delay / 1000 * (answers == late)
                gaps[i].append(token_gaps(engine, f"{turn}.{i}", prompt))
        totals = engine.pool_counters()
    loads = 1 + 2 * args.rounds * (DECODED_TOKENS // STEPS_BETWEEN_ARRIVALS)
    if totals["hit_blocks"] != loads * per_load or not per_load or totals["store_errors"]:
        sys.exit(f"Not all of the {loads} prompts were loaded: {totals}.")
    means, rows = [[*map(statistics.mean, own)] for own in gaps], []
    for (answers, prompt), own, own_means in zip(cases, gaps, means, strict=True):
        ratios = [ours / theirs for ours, theirs in zip(own_means, means[1], strict=True)]
        extremes = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append(
            {
                "The store answers": answers,
                "Loads": "yes" if prompt else "no",
                "Mean gap, ms": f"{statistics.median(own_means) * 1e3:.1f}",
                "Longest, ms": f"{statistics.median(map(max, own)) * 1e3:.0f}",
                "Mean / second row's": f"{statistics.median(ratios):.2f} ({extremes})",
            }
        )
    table(rows)


# A write's cost


def entry_key(number: int) -> str:
    return f"hpu_attn:{0:032x}:0:0:all:{number:064x}"


def full_folder(stack: ExitStack, entries: int) -> str:
    """With a tally and no index, which the first writes build."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for shard in range(256):
        (folder / f"{shard:02x}").mkdir()
    paths = DirectoryStore(folder, 1)
    for number in range(entries):
        paths.path_of(entry_key(number)).write_bytes(bytes(ENTRY_BYTES))
    (folder / "hpu_attn.tally").write_text(f"{entries * ENTRY_BYTES:020d}")
    return f"file://{folder}?max_size={entries * ENTRY_BYTES}"


def full_server(stack: ExitStack, entries: int) -> str:
    from hpu_attn.pool.redis_eviction import ORDER

    server = stack.enter_context(RedisServer(stack.enter_context(tempfile.TemporaryDirectory())))
    client = server.client()
    for first in range(0, entries, 1000):
        stamps = {entry_key(number): number for number in range(first, min(first + 1000, entries))}
        client.mset(dict.fromkeys(stamps, bytes(ENTRY_BYTES)))
        client.zadd(ORDER, stamps)
    client.connection_pool.disconnect()  # This frees its buffers.
    client.config_set("maxmemory", int(client.info()["used_memory"] / 0.9))
    client.config_set("maxmemory-policy", "allkeys-lru")
    return server.url


def writes(args: argparse.Namespace) -> None:
    from hpu_attn.pool.stamps import Clock

    sizes = [*(n for n in (10**4, 10**5) if n < args.entries), args.entries]
    numbers, clock, rows = count(args.entries), Clock(), []

    def write(store: Any) -> tuple[float, int]:
        keys, stamp = [entry_key(next(numbers)) for _ in range(ENTRIES_PER_WRITE)], clock.draw(4)
        entries, started = dict.fromkeys(keys, bytes(ENTRY_BYTES)), time.perf_counter()
        evicted = store.put(entries, {key: stamp - i for i, key in enumerate(keys)})
        return time.perf_counter() - started, evicted

    def longest_lookup_beside_writes(store: Any) -> float:
        writer = threading.Thread(target=lambda: [write(store) for _ in range(TIMED_WRITES)])
        writer.start()
        longest = 0.0
        while writer.is_alive():
            started = time.perf_counter()
            store.holds([[entry_key(number)] for number in range(16)])
            longest = max(longest, time.perf_counter() - started)
            time.sleep(0.002)
        return longest

    for name, fill in (("folder", full_folder), ("Redis", full_server)):
        with ExitStack() as stack:
            addresses = [parse_address(fill(stack, entries)) for entries in sizes]
            stores = [stack.enter_context(closing(connect(address))) for address in addresses]
            first = [max(write(store)[0] for _ in range(256)) for store in stores]
            turns = [[write(store) for store in stores] for _ in range(TIMED_WRITES)]
            means = [statistics.mean(x for x, _ in own) for own in zip(*turns, strict=True)]
            for i, own in enumerate(zip(*turns, strict=True)):
                lookup = longest_lookup_beside_writes(stores[i])
                evicted = statistics.mean(number for _, number in own)
                rows.append(
                    {
                        "Store": name,
                        "Entries": f"{sizes[i]:,}",
                        "Write, ms": f"{means[i] * 1e3:.2f}",
                        "/ first row's": f"{means[i] / means[0]:.2f}",
                        "Evicted per write": f"{evicted:.1f}",
                        "Longest lookup, ms": f"{lookup * 1e3:.0f}",
                        "Longest of the first 256 writes, ms": f"{first[i] * 1e3:.0f}",
                    }
                )
    table(rows)


def main() -> None:
    suites = {suite.__name__: suite for suite in (prefix, latency, writes)}
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("suite", nargs="?", choices=suites, help="default: all")
    parser.add_argument("--model", default=arguments.DEFAULT_MODEL)
    parser.add_argument("--prefix", type=arguments.positive, default=2048, help="in tokens")
    parser.add_argument("--rounds", type=arguments.positive, default=3)
    parser.add_argument("--delay", type=arguments.positive, default=200, help="in ms")
    parser.add_argument("--entries", type=arguments.positive, default=10**6, help="at most")
    arguments.add_device(parser)
    args = parser.parse_args()
    for name in [args.suite] if args.suite else suites:
        suites[name](args)


if __name__ == "__main__":
    main()
