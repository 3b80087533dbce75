"""Runs the Python compiler passes of Habana's bridge on the graphs that hpu_attn compiles.

The passes are imported in place from a checkout of HabanaAI/gaudi-pytorch-bridge, and the CPU runs
what they produce. The exit status is 1 after a crash, a fallback, a split graph, a copied cache or
a wrong result, and also if one of the planted faults goes unnoticed.
"""

import argparse
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
BLOCK_SIZE, BLOCKS, HEADS, KV_HEADS, HEAD_SIZE = 128, 24, 8, 2, 128
FEW_GRAPHS = {"HPU_ATTN_DECODE_GRAPHS": "4", "HPU_ATTN_PROMPT_GRAPHS": "4"}
# Block tables, sequence lengths and query lengths. The first two sequences share a block.
DECODE = [[0, 1, 2], [0, 3], [4]], [300, 200, 7], [1, 1, 1]
FRESH_PROMPTS = ([[0]], [90], [90]), ([[0, 1]], [200], [200])
CACHED_PROMPTS = [[0, 1, 2, 3], [4]], [500, 30], [100, 30]

verdicts: list = []  # of the graphs that the current case has compiled


def attention(dtype: str, path: str) -> None:
    """Warms up every bucket, then compares each step from its graph with the same run eagerly."""
    import torch

    from hpu_attn import PagedAttention

    cache = _cache(dtype)
    cache.write(*torch.randn(2, 1024, KV_HEADS, HEAD_SIZE).bfloat16(), torch.arange(1024))
    with patch.dict(os.environ, FEW_GRAPHS, VLLM_CONTIGUOUS_PA=str(path == "contiguous")):
        eager, compiled = (PagedAttention(cache.layout, num_heads=HEADS) for _ in range(2))
        limits = {"max_num_seqs": 4, "max_model_len": 512, "max_num_batched_tokens": 256}
        eager.warm_up(cache, **limits, graphs=False)  # With equal buckets only the passes differ.
        compiled.warm_up(cache, **limits, graphs=True)
    assert compiled.plan(*DECODE).path == path
    for step in (DECODE, *FRESH_PROMPTS, CACHED_PROMPTS):
        query = torch.randn(sum(step[2]), HEADS, HEAD_SIZE).bfloat16()
        results = [each.run(query, cache, each.plan(*step)) for each in (compiled, eager)]
        torch.testing.assert_close(*results)


def cache_write(dtype: str) -> None:
    import torch

    compiled, eager = _cache(dtype), _cache(dtype)
    rows = *torch.randn(2, 4, KV_HEADS, HEAD_SIZE).bfloat16(), torch.tensor([5, 130, -1, 7])
    _compile(compiled.write, *rows)
    eager.write(*rows)
    assert torch.equal(compiled.key.float(), eager.key.float())
    assert torch.equal(compiled.value.float(), eager.value.float())


def engine(ranks: int, dtype: str, by_layer: bool = True) -> None:
    """A Llama's embedding, layers, last norm and sampler. In float32 its tokens are checked too."""
    from tests.device.on_double.engines import engine_on_double
    from tests.device.on_double.ranks import two_ranks_on_double
    from tests.engines import greedy
    from tests.models import assert_greedy, random_prompts, save_tiny_model

    prompts = random_prompts([1, 30], shared=17)
    flags = {"VLLM_SKIP_WARMUP": "true", "VLLM_T_COMPILE_REGIONAL_COMPILATION": str(by_layer)}
    options = {"dtype": dtype, "kv_cache_memory_bytes": 2**18}
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(folder)
        if ranks == 1:
            with engine_on_double(model, flags, **options) as (running, _):
                tokens = greedy(running, prompts, 3)
        else:
            from tests.doubles.bridge_worker import BridgeWorker

            with two_ranks_on_double(model, BridgeWorker, flags, **options) as running:
                tokens = greedy(running, prompts, 3)
                for of_rank in running.llm.collective_rpc("verdicts"):
                    verdicts.extend(of_rank)
            assert any(verdict.all_reduces for verdict in verdicts), "No graph has an all-reduce."
        if dtype == "float32":
            assert_greedy(model, prompts, tokens, 3)


def unsupported_operator() -> None:
    import torch

    _compile(lambda x: torch.special.i0e(x + 1) * 2, torch.ones(4))


def leading_all_reduce() -> None:
    import torch
    import torch.distributed as dist

    from hpu_attn.comm.all_reduce import summed

    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        _compile(lambda x: summed(x, dist.group.WORLD) + 1, torch.ones(4))
    finally:
        dist.destroy_process_group()


def read_before_write() -> None:
    import torch

    _compile(lambda x, i: x.index_copy_(0, i, x[:1] + 1).sum(), torch.ones(4), torch.tensor([2]))


FP8 = "float8_e4m3fn"
CASES: dict[str, Callable[[], None]] = {
    "gather decode and prefill": partial(attention, "bfloat16", "gather"),
    "contiguous decode and prefill": partial(attention, "bfloat16", "contiguous"),
    "cache write": partial(cache_write, "bfloat16"),
    "FP8 gather decode and prefill": partial(attention, FP8, "gather"),
    "FP8 contiguous decode and prefill": partial(attention, FP8, "contiguous"),
    "FP8 cache write": partial(cache_write, FP8),
    "Llama in bfloat16": partial(engine, 1, "bfloat16"),
    "tensor-parallel Llama, by layer": partial(engine, 2, "float32"),
    "tensor-parallel Llama, as one graph": partial(engine, 2, "float32", by_layer=False),
}
# Each planted fault, and words that the findings about it must hold.
PLANTED = {
    unsupported_operator: ("special_i0e.default falls back", "split into 2"),
    leading_all_reduce: ("pass_reorder_allreduce",),
    read_before_write: ("copies a whole input",),
}


def _cache(dtype: str):
    import torch

    from hpu_attn import CacheLayout, KVCache

    sizes = BLOCKS, BLOCK_SIZE, KV_HEADS, HEAD_SIZE
    return KVCache(CacheLayout(*sizes, dtype=getattr(torch, dtype), device="hpu"))


def _compile(function: Callable, *arguments: object) -> None:
    import torch

    with torch.inference_mode():
        torch.compile(function, backend="hpu_backend", dynamic=False, fullgraph=True)(*arguments)


def findings_of(case: Callable[[], None]) -> list[str]:
    import torch

    verdicts.clear()
    torch._dynamo.reset()  # Or a graph that an earlier case compiled would not be seen again.
    torch.manual_seed(0)
    try:
        case()
        findings = [] if verdicts else ["no graph reached hpu_backend"]
    except Exception as error:
        findings = ["".join(traceback.format_exception(getattr(error, "inner_exception", error)))]
    return [*dict.fromkeys(fault for verdict in verdicts for fault in verdict.faults), *findings]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of HabanaAI/gaudi-pytorch-bridge")
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="run the cases with TEXT in the name"
    )
    args = parser.parse_args()
    if not (args.checkout / "scripts/hpu_op.yaml").is_file():
        parser.error(f"{args.checkout} is no checkout of the bridge: it lacks scripts/hpu_op.yaml.")
    if not (chosen := {name: case for name, case in CASES.items() if args.k in name}):
        parser.error(f"No case has {args.k!r} in its name. They are: {', '.join(CASES)}.")

    # The mode must be set before torch is imported, which is why the cases import it themselves.
    os.environ.update(PT_HPU_LAZY_MODE="0", BRIDGE_CHECKOUT=str(args.checkout.resolve()))
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", TQDM_DISABLE="1")
    sys.path[:0] = [str(ROOT / "tests/doubles"), str(ROOT)]
    import_module("tests.doubles.stand_in")
    from tests.doubles import bridge, partitions, processes

    os.environ["PYTHONPATH"] = str(processes.STARTUP)  # for the processes that vLLM starts
    bridge.install(args.checkout, lambda module: verdicts.append(partitions.judge(module)))
    failed = False
    for case, words in PLANTED.items():
        findings = "\n".join(findings_of(case))
        caught = all(word in findings for word in words)
        failed |= not caught
        print(f"{'caught' if caught else 'MISSED':7}planted {case.__name__.replace('_', ' ')}")
        if not caught:
            print(findings)
    for name, case in chosen.items():
        findings = findings_of(case)
        failed |= bool(findings)
        counts = (
            f"{len(verdicts)} graphs, {sum(x.recipes for x in verdicts)} recipes, "
            f"{sum(x.all_reduces for x in verdicts)} all-reduces, "
            f"{sum(x.operators for x in verdicts)} operators"
        )
        print(f"{'FAILED' if findings else 'ok':7}{name}: {counts}", flush=True)
        for finding in findings:
            print(" " * 7 + finding)
    return failed


if __name__ == "__main__":
    sys.exit(main())
