"""Time the host's work for a steady decode step beside vllm-gaudi's attention metadata alone.

Ours is the whole way from vLLM's SchedulerOutput to its ModelRunnerOutput, with the copies into the
graphs' inputs and without the graphs. Theirs is `get_habana_paged_attn_buffers`, run from the
checkout. Exits with 1 if ours takes more than a fifth: python -m scripts.bench_host CHECKOUT
"""

import argparse
import ast
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from tabulate import tabulate

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.device.registry import device_for
from hpu_attn.engine.runner import Runner
from hpu_attn.engine.sampling import SamplingParams
from hpu_attn.engine.step import NewRequest, Step
from hpu_attn.tools.bench.peer_buckets import decode_sizes
from tests.engine.tiny import FULL_LAYERS, new_runner

SEQUENCES, BLOCK, STEPS, TARGET = 256, 128, 200, 0.2
LIMITS = Limits(SEQUENCES, 8192, 8192, 5600, BLOCK)
PEERS_SOURCES = {
    "vllm_gaudi/v1/worker/hpu_model_runner.py": (
        "get_habana_paged_attn_buffers",
        "flatten",
        "gather_list",
    ),
    "vllm_gaudi/extension/utils.py": ("pad_list",),
}


def peers_metadata(checkout: Path, contiguous: bool) -> Callable[..., object]:
    """Its module imports a card's runtime, so only the functions are loaded. Its bucket is free."""
    scope: dict[str, Any] = {"torch": torch, "itertools": itertools, "Any": Any}
    for file, names in PEERS_SOURCES.items():
        nodes = ast.walk(ast.parse((checkout / file).read_bytes()))
        wanted = [x for x in nodes if isinstance(x, ast.FunctionDef) and x.name in names]
        exec(compile(ast.Module(wanted, []), file, "exec"), scope)
    sizes = sorted(n for tokens, n in decode_sizes(LIMITS, contiguous) if tokens == SEQUENCES)
    runner = SimpleNamespace(
        attn_block_size=BLOCK,
        use_contiguous_pa=contiguous,
        bucketing_manager=SimpleNamespace(
            find_decode_bucket=lambda rows, blocks: (rows, 1, next(n for n in sizes if n >= blocks))
        ),
        get_dp_padding=lambda size: 0,
        _PAD_BLOCK_ID=LIMITS.num_blocks,
        model_config=SimpleNamespace(dtype=torch.bfloat16),
    )
    return partial(scope["get_habana_paged_attn_buffers"], runner)


def our_step(runner: Runner, output: Any) -> None:
    from hpu_attn.vllm_plugin.versions import steps

    runner.prepare(steps.step_of(output))
    runner.forward()
    steps.runner_output(runner.sample()(), None)


def measure(checkout: Path, contiguous: bool, context: int) -> tuple[float, float, float]:
    """Median milliseconds: theirs, our steady step, and our step that is planned anew."""
    from vllm.v1.core.sched.output import SchedulerOutput

    flags = {"HPU_ATTN_PROFILE": "gaudi3", "HPU_ATTN_KERNEL": "portable", "HPU_ATTN_GRAPHS": "true"}
    with patch.object(device_for("cpu").graphs, "capture", lambda program: lambda: None):
        runner, _ = new_runner(
            flags | {"VLLM_CONTIGUOUS_PA": str(contiguous)}, LIMITS, layers=FULL_LAYERS
        )
    theirs, free = peers_metadata(checkout, contiguous), itertools.count()
    lengths = np.random.default_rng(0).integers(context // 2, context * 3 // 2, SEQUENCES)
    # vLLM's block ids scatter. We remap them in the step; their defragmenter is not timed.
    scattered = np.random.default_rng(1).permutation(LIMITS.num_blocks)
    ids = [f"request-{i}" for i in range(SEQUENCES)]
    tables = [[next(free) for _ in range(-(-length // BLOCK))] for length in lengths]
    params = SamplingParams(temperature=0.8, top_p=0.9)
    runner.prepare(
        Step(
            ids,
            np.zeros_like(lengths),
            lengths,
            new={id: NewRequest(params, int(n)) for id, n in zip(ids, lengths, strict=True)},
            block_tables={id: [scattered[x]] for id, x in zip(ids, tables, strict=True)},
            histories={id: [0] * n for id, n in zip(ids, lengths, strict=True)},
        )
    )
    pairs = []
    for step in range(STEPS):
        output, starts = SchedulerOutput.make_empty(), (lengths + step).tolist()
        known = output.scheduled_cached_reqs
        known.req_ids, known.num_computed_tokens = ids, starts
        known.new_block_ids = [None] * SEQUENCES
        output.finished_req_ids = {"another"} if step % 2 else set()
        output.num_scheduled_tokens = dict.fromkeys(ids, 1)
        for i in ((lengths + step) % BLOCK == 0).nonzero()[0]:
            tables[i].append(next(free))
            known.new_block_ids[i] = ([int(scattered[tables[i][-1]])],)
        slots = [[x[-1] * BLOCK + start % BLOCK] for x, start in zip(tables, starts, strict=True)]
        runs = partial(theirs, tables, slots, SEQUENCES), partial(our_step, runner, output)
        pairs.append([milliseconds(run) for run in runs])
    assert runner.report()["counters"]["contiguous" if contiguous else "gather"] == STEPS
    their_times, our_times = zip(*pairs, strict=True)
    median = statistics.median
    return median(their_times), median(our_times[::2]), median(our_times[1::2])


def milliseconds(run: Callable[[], object]) -> float:
    start = time.thread_time()
    run()
    return (time.thread_time() - start) * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root of vllm-gaudi's repository")
    checkout = parser.parse_args().checkout
    if missing := [file for file in PEERS_SOURCES if not (checkout / file).is_file()]:
        parser.error(f"{checkout} is no checkout of vllm-gaudi: it lacks {missing[0]}.")
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", HPU_ATTN_DEVICE="cpu")
    torch.set_num_threads(1)
    rows = []
    missed = False
    for context, path in itertools.product((1024, 2400), ("contiguous", "gather")):
        theirs, ours, anew = measure(checkout, path == "contiguous", context)
        rows.append([context, path, theirs, ours / theirs, anew / theirs])
        missed |= ours > TARGET * theirs
    times = ["Their metadata, ms", "Our steady step", "Our step planned anew"]
    print(tabulate(rows, ["Mean context", "Path", *times], "github", floatfmt=".2f"))
    return int(missed)


if __name__ == "__main__":
    with torch.inference_mode():
        sys.exit(main())
