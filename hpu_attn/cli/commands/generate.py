"""Complete prompts through vLLM, and say what ran."""

import argparse
import json
import math
import sys
import time
from contextlib import redirect_stdout, suppress
from typing import Any

from hpu_attn.cli import arguments, kv_pool
from hpu_attn.cli.log import log_to_stderr
from hpu_attn.config.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument("--model", default=arguments.DEFAULT_MODEL, help="default: %(default)s")
    parser.add_argument(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        help="default: float32 on the CPU, and auto on a Gaudi",
    )
    parser.add_argument(
        "--max-tokens", type=arguments.positive, default=32, help="default: %(default)s"
    )
    parser.add_argument(
        "--temperature", type=_temperature, default=0.0, help="default: 0, which is greedy"
    )
    parser.add_argument("--seed", type=int)
    parser.add_argument("--max-model-len", type=arguments.positive, help="default: the model's")
    parser.add_argument("--kv-cache-dtype", choices=("auto", "fp8"), default="auto")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments.add_device(parser)
    arguments.add_graphs(parser)
    kv_pool.add_argument(parser)


def _temperature(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} must be a number, 0 or more")


def run(args: argparse.Namespace) -> None:
    from hpu_attn.vllm_plugin.launch import offline_engine

    if "" in args.prompts:
        raise InputError(f"Prompt {args.prompts.index('') + 1} is empty.")
    arguments.apply_graphs(args)
    device = arguments.chosen_device(args)
    engine_arguments = {
        "dtype": args.dtype or ("float32" if device == "cpu" else "auto"),
        "kv_cache_dtype": args.kv_cache_dtype,
        "max_model_len": args.max_model_len,
        # Small limits mean few buckets to warm up.
        "max_num_seqs": min(len(args.prompts), 128),
        "max_num_batched_tokens": 512,
        "kv_transfer_config": kv_pool.transfer_config(args),
        "disable_log_stats": args.kv_pool is None,
    }
    with (
        log_to_stderr(),
        redirect_stdout(sys.stderr),
        offline_engine(args.model, device, **engine_arguments) as engine,
    ):
        started = time.perf_counter()
        completions = engine.generate(
            args.prompts, max_tokens=args.max_tokens, temperature=args.temperature, seed=args.seed
        )
        seconds = time.perf_counter() - started
        report = engine.reports()[0]
        pool = engine.pool_counters() if args.kv_pool else None
    steps = {path: report["counters"][path] for path in ("gather", "contiguous")}
    result = {
        "model": args.model,
        "outputs": [
            {"prompt": prompt, **completion._asdict()}
            for prompt, completion in zip(args.prompts, completions, strict=True)
        ],
        **{key: report[key] for key in ("device", "profile", "kernel", "graphs", "reason")},
        "path": " and ".join(path for path, count in steps.items() if count) or "none",
        "steps": steps,
        "late_compilations": report["counters"]["late_compilations"],
        "tokens_per_second": sum(len(c.token_ids) for c in completions) / seconds,
        **({"kv_pool": pool} if pool else {}),
    }
    print(json.dumps(result, indent=2) if args.json else _as_text(result))


def _as_text(result: dict[str, Any]) -> str:
    texts = "\n\n".join(output["prompt"] + output["text"] for output in result["outputs"])
    facts = ", ".join(f"{key}: {result[key]}" for key in ("device", "profile", "kernel", "path"))
    if result["graphs"]:
        facts += f", compilations after warm-up: {result['late_compilations']}"
    if pool := result.get("kv_pool"):
        facts += f", blocks from the pool: {pool['hit_blocks']}"
    return f"{texts}\n\n{facts}, {result['tokens_per_second']:.1f} tokens/s\n{result['reason']}"
