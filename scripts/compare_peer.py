"""Run a checkout of vllm-gaudi or vllm-hpu-extension beside hpu_attn on the CPU.

Prints the tables of the manual that name a peer, and exits with 1 if a target is missed.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from hpu_attn import KVCache
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.cli.main import main as hpu_attn
from hpu_attn.compat import kernel
from hpu_attn.config.settings import Precision
from hpu_attn.device.hpu import HpuDevice
from hpu_attn.tools.bench import peer_buckets
from hpu_attn.tools.bench.counts import flat_pa_cost, kv_bytes
from hpu_attn.tools.bench.peer import configured, latent_arguments
from hpu_attn.tools.bench.traffic.comparison import PEER_FLAGS
from hpu_attn.tools.bench.traffic.loops import LIMITS
from hpu_attn.tools.bench.traffic.peer_steps import Defragmenter, PeerBuckets
from hpu_attn.tools.bench.traffic.peer_time import DECODE_BYTES, FUSED_DECODE_BYTES
from tests.peers import adapters, model, runtime, steps
from tests.scenes import Scene

PATHS = ("gather", "contiguous")
DTYPES = (torch.bfloat16, torch.float32)
# The logits' standard deviation, and the most that our error may be of theirs.
LOGITS = {"ordinary": (1, 0.5), "large": (150, 0.1)}
# Batch, heads, KV heads, head size, context, block size.
SHAPES = ((16, 32, 8, 128, 1024, 128), (8, 16, 16, 64, 512, 128), (1, 32, 8, 128, 256, 128))
SEEDED_STEPS = 300

Row = tuple[list[str], bool]  # the cells, and whether they meet the target
Run = Callable[[Callable[..., Tensor]], Tensor]  # runs a step with the given flat_pa


def compact_scene(shape: Sequence[int], dtype: torch.dtype) -> Scene:
    batch, heads, kv_heads, head_size, context, block = shape
    return Scene([context] * batch, None, heads, kv_heads, head_size, block, dtype, spare_blocks=0)


def ragged_scene(dtype: torch.dtype, **options: Any) -> Scene:
    lengths = [1000, 897, 700, 513, 384, 300, 129, 50]
    return Scene(lengths, None, 32, 8, 128, 128, dtype, options=options)


def direct(peer: Any, scene: Scene, path: str, stale: tuple[float, float] = (0, 0)) -> Run:
    call = peer.call(scene, path, stale)
    return lambda kernel: kernel(**call)


def ways_in(peer: Any) -> dict[str, Callable[[Scene, str], Run]]:
    layer = {"`HPUAttentionImpl`": peer.layer} if peer.has_layer else {}
    return {"`flat_pa`": partial(direct, peer), **layer}


def rms_error(output: Tensor, expected: Tensor) -> float:
    return float((output.double() - expected).square().mean().sqrt())


def times(ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> list[float]:
    """Their and our milliseconds of CPU time, and ours over theirs: medians of interleaved runs."""

    def milliseconds(function: Callable[[], object], repeats: int) -> float:
        start = time.process_time()
        for _ in range(repeats):
            function()
        return (time.process_time() - start) * 1e3 / repeats

    ours(), theirs()
    repeats = math.ceil(30 / max(milliseconds(theirs, 1), 0.1))
    pairs = [(milliseconds(theirs, repeats), milliseconds(ours, repeats)) for _ in range(rounds)]
    columns = [*zip(*pairs, strict=True), [mine / other for other, mine in pairs]]
    return [statistics.median(column) for column in columns]


def errors(peer: Any) -> Iterator[Row]:
    for logits, (deviation, target) in LOGITS.items():
        scene = ragged_scene(torch.bfloat16)
        scene.queries = [query * deviation for query in scene.queries]
        expected = scene.expected()
        for way, prepare in ways_in(peer).items():
            for path in PATHS:
                run = prepare(scene, path)
                theirs, ours = (rms_error(run(k), expected) for k in (peer.theirs, peer.ours))
                cells = [logits, way, path, f"{theirs:.1e}", f"{ours:.1e}", f"{ours / theirs:.3f}"]
                yield cells, ours <= target * theirs


def card_errors(peer: Any) -> Iterator[Row]:
    """Ours over theirs at each of a card's levels, whose arithmetic runs on the CPU here."""
    for level in Precision:
        ratios: dict[str, list[float]] = {"worker": [], "drop-in": []}
        for deviation, _ in LOGITS.values():
            scene = ragged_scene(torch.bfloat16)
            scene.queries = [query * deviation for query in scene.queries]
            run, expected = direct(peer, scene, "gather"), scene.expected()
            arithmetic = Arithmetic(HpuDevice(torch.device("cpu")), level)
            with (
                configured(False, level > Precision.DEFAULT),
                patch.object(kernel, "level_on", lambda *_, level=level: (level, False)),
                patch(
                    "hpu_attn.attention.paged.arithmetic_for", lambda *_, chosen=arithmetic: chosen
                ),
            ):
                theirs = rms_error(run(peer.theirs), expected)
                ratios["drop-in"].append(rms_error(run(peer.ours), expected) / theirs)
                ratios["worker"].append(rms_error(scene.output("portable"), expected) / theirs)
        cells = [f"{ratio:.3f}" for own in ratios.values() for ratio in own]
        yield [level.name.lower(), *cells], round(max(map(max, ratios.values())), 2) <= 1


def restatements(peer: Any) -> Iterator[Row]:
    """What the tests and `hpu-attn buckets` assume of vllm-gaudi, against the real one."""
    call = peer.call(ragged_scene(torch.bfloat16), "gather")
    for wide in (False, True):
        with configured(False, wide):
            same = torch.equal(peer.theirs(**call), model.flat_pa(**call))
        for shape in (DecodeShape(64, 1024, 0), DecodeShape(64, 0, 1024)):
            real, ours = (
                flat_pa_cost(f, shape, "llama3-8b", wide) for f in (peer.theirs, model.flat_pa)
            )
            same &= (real.bytes_moved, real.operators) == (ours.bytes_moved, ours.operators)
        yield [f"bits and counts of `flat_pa`, float32 softmax {wide}"], same
    scene = Scene([256, 128, 384], None, 16, 1, 72, 128, kv_lora_rank=64)
    cache, query = scene.fill(KVCache(scene.layout())), torch.cat(scene.queries)
    blocks, owners = np.array([(x, i) for i, own in enumerate(scene.tables) for x in own]).T
    call = latent_arguments(query, cache, blocks, owners, False)
    with configured(False):
        results = [f(**call) for f in (peer.their_mla, peer.ops.flat_pa_mla, model.flat_pa_mla)]
    same = all(rms_error(result, scene.expected()) < 1e-5 for result in results)
    yield ["`flat_pa_mla`: theirs, the installed drop-in and the restatement are right"], same
    common = import_module("vllm_gaudi.extension.bucketing.common")
    for sizes in ((256, 131072, 8192, 5600), (128, 8192, 2048, 4096), (32, 4096, 2048, 1024)):
        limits, same = Limits(*sizes, 128), True
        for contiguous in (False, True):
            with configured(contiguous):
                manager = common.HPUBucketingManager()
                manager.initialize(sizes[0], 1, 128, sizes[2], sizes[1])
                manager.num_hpu_blocks = limits.num_blocks
                manager.generate_decode_buckets()
                manager.generate_prompt_buckets()
            decode = [(tokens, blocks) for tokens, _, blocks in manager.decode_buckets]
            same &= decode == peer_buckets.decode_sizes(limits, contiguous)
            same &= [x[1:] for x in manager.prompt_buckets] == peer_buckets.prompt_sizes(limits)
        yield [f"default buckets for {sizes}"], same


def restated_steps(peer: Any) -> Iterator[Row]:
    """What `hpu-attn traffic` assumes of vllm-gaudi, against the real one."""
    batches = [seeded_batch(seed) for seed in range(SEEDED_STEPS)]
    for name, flags in PEER_FLAGS.items():
        ours = PeerBuckets(LIMITS, flags)
        same = True
        with steps.runner_with(LIMITS, flags) as runner:
            for batch in batches:
                same &= ours.decode_pass(batch) == steps.decode_pass(runner, batch)
                same &= ours.prompt_passes(batch) == steps.prompt_passes(runner, batch)
        yield [f"the passes of {len(batches)} seeded steps, with the flags: {name}"], same
    yield [f"the block moves of {SEEDED_STEPS} seeded steps"], moves_agree()

    shape = DecodeShape(64, 1024, 0)
    in_use = kv_bytes("llama3-8b", shape.blocks)
    plain = flat_pa_cost(peer.theirs, shape, "llama3-8b").bytes_moved / in_use
    yield [f"a decode moves {plain:.3f} bytes"], round(plain, 2) == DECODE_BYTES
    with steps.fused_softmax():
        fused = flat_pa_cost(peer.theirs, shape, "llama3-8b").bytes_moved / in_use
    yield [f"with the fused softmax it moves {fused:.3f}"], round(fused, 2) == FUSED_DECODE_BYTES


def seeded_batch(seed: int) -> Batch:
    """Make a step of decodes, then prompts with cached context, and then prompts without."""
    random = np.random.default_rng(seed)
    decodes = int(2 ** random.uniform(0, 7.5)) - 1
    prompts = int(2 ** random.uniform(0, 4.5))
    room = LIMITS.max_num_batched_tokens - decodes
    queries = np.append(np.ones(decodes, int), random.integers(2, room // prompts, prompts))
    contexts = random.integers(1, int(2 ** random.uniform(2, 11.5)), decodes + prompts)
    contexts[decodes + random.integers(0, 3) :] = 0
    return Batch.compact(contexts + queries, queries, LIMITS.block_size)


def moves_agree() -> bool:
    """In each step some blocks are freed, and some are taken from anywhere in the cache."""
    random = np.random.default_rng(0)
    ours = Defragmenter(LIMITS.num_blocks)
    theirs = steps.Defragmenter()
    in_use = np.zeros(0, np.int64)
    for _ in range(SEEDED_STEPS):
        kept = in_use[random.random(len(in_use)) > 10 ** random.uniform(-3, 0)]
        taken = random.integers(1, random.choice([50, LIMITS.num_blocks]), random.choice([1, 700]))
        in_use = np.union1d(kept, taken)
        if ours.arrange(in_use) != theirs.arrange(in_use):
            return False
        if ours.physical[in_use].tolist() != theirs.physical(in_use):
            return False
    return True


def features(peer: Any) -> Iterator[Row]:
    """In float32, where an error is a difference in meaning and not in rounding."""
    cases: dict[str, dict[str, Tensor]] = {"plain": {}}
    if "position_bias" in peer.parameters and peer.generation != "late 2024":
        cases["`position_bias` (ALiBi)"] = {"alibi_slopes": 0.8 ** torch.arange(1.0, 33)}
    if "sinks" in peer.parameters:
        cases["`sinks`"] = {"sinks": torch.linspace(0, 4, 32)}
    for name, options in cases.items():
        scene = ragged_scene(torch.float32, **options)
        run, expected = direct(peer, scene, "gather"), scene.expected()
        theirs, ours = (rms_error(run(k), expected) for k in (peer.theirs, peer.ours))
        yield [f"error, {name}", f"{theirs:.1e}", f"{ours:.1e}"], ours < 1e-6

    def spoilt(run: Run) -> list[int]:
        return [int(run(k).isnan().flatten(1).any(1).sum()) for k in (peer.theirs, peer.ours)]

    scene = ragged_scene(torch.float32)
    theirs, ours = spoilt(direct(peer, scene, "contiguous", (math.nan, math.nan)))
    yield ["requests lost of 8, NaN in unused slots", str(theirs), str(ours)], ours == 0
    scene.queries[0].fill_(math.nan)
    theirs, ours = spoilt(direct(peer, scene, "contiguous"))
    yield ["requests lost of 8, NaN in one query", str(theirs), str(ours)], ours == 1
    if peer.has_layer:
        scene = ragged_scene(torch.bfloat16)  # as on a card, whose decode does not clean V
        scene.values[0][-1, 0, 0] = math.nan  # in the token that the layer writes
        with patch.object(kernel, "level_on", lambda *_: (Precision.DEFAULT, False)):
            theirs, ours = spoilt(peer.layer(scene, "gather"))
        yield ["requests lost of 8, NaN in one value", str(theirs), str(ours)], ours == 1


def time_ratios(peer: Any, shapes: Sequence[Sequence[int]], rounds: int) -> Iterator[Row]:
    for shape in shapes:
        for dtype in DTYPES:
            scene = compact_scene(shape, dtype)
            runs = [prepare(scene, path) for prepare in ways_in(peer).values() for path in PATHS]
            ratios = [
                times(partial(r, peer.ours), partial(r, peer.theirs), rounds)[2] for r in runs
            ]
            cells = ["{}, {}/{} of {}, {}, {}".format(*shape), str(dtype).removeprefix("torch.")]
            yield cells + [f"{ratio:.2f}" for ratio in ratios], max(ratios) <= 1


def portable_times(peer: Any, shape: Sequence[int], rounds: int) -> Iterator[Row]:
    for dtype in DTYPES:
        scene = compact_scene(shape, dtype)
        cache, query = scene.fill(KVCache(scene.layout())), torch.cat(scene.queries)
        for path in PATHS:
            run = direct(peer, scene, path)  # It sets VLLM_CONTIGUOUS_PA, which we read too.
            attention = scene.attention("portable")
            plan = attention.plan(scene.tables, scene.seq_lens)
            assert plan.path == path
            step = partial(attention.run, query, cache, plan)
            scene.check(step())
            theirs, ours, ratio = times(step, partial(run, peer.theirs), rounds)
            cells = [str(dtype).removeprefix("torch."), path, f"{theirs:.0f}", f"{ours:.0f}"]
            yield [*cells, f"{ratio:.2f}"], ratio <= 1


def print_table(header: Sequence[str], rows: Iterator[Row]) -> bool:
    lines = []
    all_met = True
    for cells, met in rows:
        last = cells[-1] if met else f"{cells[-1]} (target missed)"
        lines.append([*cells[:-1], last])
        all_met &= met
    print(f"\n{tabulate(lines, header, 'github', disable_numparse=True)}", flush=True)
    return all_met


def commit_of(checkout: Path) -> str:
    if not (checkout / ".git").exists():
        return "an unknown commit"
    command = ["git", "-C", os.fspath(checkout), "rev-parse", "--short=8", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root of either peer's repository")
    parser.add_argument("--rounds", type=int, default=5, help="timed pairs for each figure")
    parser.add_argument(
        "--portable", action="store_true", help="only time their flat_pa beside PagedAttention"
    )
    parser.add_argument(
        "--card", action="store_true", help="only count, and compare errors at a card's levels"
    )
    sizes = ("BATCH", "HEADS", "KV_HEADS", "HEAD_SIZE", "CONTEXT", "BLOCK")
    parser.add_argument("--shape", type=int, nargs=6, metavar=sizes, help="time this shape instead")
    options = parser.parse_args()
    shapes = [options.shape] if options.shape else SHAPES
    if min(shapes[0]) < 1 or shapes[0][1] % shapes[0][2]:
        parser.error(f"--shape {shapes[0]} must be positive, with HEADS a multiple of KV_HEADS.")
    if options.rounds < 1:
        parser.error(f"--rounds {options.rounds} must be at least 1.")
    checkout = options.checkout.expanduser().resolve()
    if not (driver := adapters.for_checkout(checkout)):
        parser.error(f"{checkout} holds neither vllm_gaudi nor vllm_hpu_extension.")
    if options.card and driver is not adapters.Gaudi:
        parser.error("--card takes a checkout of vllm-gaudi.")
    runtime.prepare(checkout)
    try:
        peer = driver()
    except ValueError as error:
        parser.error(f"{error}.")
    except ImportError as error:
        parser.error(f"The peer needs numba, and the vLLM that it was written for: {error}.")
    warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")  # The peers call it.
    torch.set_num_threads(1)
    print(f"{peer.name} at {commit_of(checkout)}, torch {torch.__version__}, one CPU thread")

    if options.card:
        columns = [f"{way}, {logits}" for way in ("Worker", "Drop-in") for logits in LOGITS]
        met = [print_table(["Level", *columns], card_errors(peer))]
        met.append(print_table(["Restated as it is"], restatements(peer)))
        met.append(print_table(["Priced as it runs"], restated_steps(peer)))
        peer.ops.flat_pa, peer.ops.flat_pa_mla = peer.theirs, peer.their_mla
        return hpu_attn(["cost"]) or int(not all(met))
    if options.portable:
        header = ["Type", "Path", "Their `flat_pa`, ms", "Portable kernel, ms", "Ratio"]
        return int(not print_table(header, portable_times(peer, shapes[0], options.rounds)))
    columns = [f"{way}, {path}" for way in ways_in(peer) for path in PATHS]
    tables = [
        (["Logits", "Through", "Path", "Their error", "Ours", "Ratio"], errors(peer)),
        (["In float32", "Theirs", "Ours"], features(peer)),
        (
            ["Batch, heads, context, block", "Type", *columns],
            time_ratios(peer, shapes, options.rounds),
        ),
    ]
    met = [print_table(header, rows) for header, rows in tables]
    return int(not all(met))


if __name__ == "__main__":
    with torch.inference_mode():
        sys.exit(main())
