"""What the program that a Gaudi runs costs, by the cost meter. Nothing here is timed."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.layout import FP8, CacheLayout
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.arithmetic import arithmetic_for
from hpu_attn.attention.kernels.kernel import Kernel, Part
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.shapes import Shape
from hpu_attn.attention.planning.step_time import needed_pairs
from hpu_attn.compat import flat_pa
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Precision, Settings
from hpu_attn.cost.meter import Cost, measure
from hpu_attn.tools.bench import peer
from hpu_attn.tools.bench.cases import BLOCK_SIZE, MODELS, Model, model_of
from hpu_attn.tools.bench.peer_buckets import decode_sizes
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.seeded_steps import decode_steps, prompt_steps

LABEL = "COUNTS of one layer's attention on a Gaudi, by the cost meter; nothing was timed"
_MODELS = ("llama3-8b", "llama3-70b-tp8")
_SEQUENCES = 64
_BLOCKS = 1024
# Each is so many chunks, of so many queries, after so many cached tokens.
_PROMPTS = [(10, 800, 0), (3, 1900, 0), (1, 7000, 0), (32, 16, 4096), (1, 8192, 120000)]


@cache
def layer_cost(
    shape: Shape,
    model: str | Model = _MODELS[0],
    precision: Precision = Precision.DEFAULT,
    stored: torch.dtype = torch.bfloat16,
    block_size: int = BLOCK_SIZE,
) -> tuple[Cost, Cost]:
    """What each layer does in a forward pass of this shape, and what all share: the masks."""
    _, heads, kv_heads, size, rank, *_ = model_of(model)
    with torch.inference_mode():
        blocks = shape.blocks if isinstance(shape, DecodeShape) else 1
        layout = CacheLayout(blocks, block_size, kv_heads, size, stored, "meta", rank)
        cache = KVCache(layout, profile="gaudi3")
        arithmetic = arithmetic_for(cache.device, precision)
        kernel = Kernel("portable", layout, heads, Scoring(size**-0.5), arithmetic)
        part = Part.on(cache.key.device, shape, shape.idle_index())
        dtype = torch.bfloat16 if stored == FP8 else stored
        query = cache.key.new_empty((shape.tokens, heads, size), dtype=dtype)
        masks = measure(lambda: kernel.masks(part, query.dtype))
        return measure(lambda: kernel.run(query, cache, [part])), masks


def flat_pa_cost(
    function: Callable[..., Tensor], shape: DecodeShape, model: str, fp32_softmax: bool = False
) -> Cost:
    """Of ours or of a peer's, on the metadata that a host would give it."""
    _, heads, kv_heads, size, *_ = MODELS[model]
    with torch.inference_mode(), peer.configured(bool(shape.sliced), fp32_softmax):
        cache = KVCache(CacheLayout(shape.blocks, BLOCK_SIZE, kv_heads, size, device="meta"))
        query = cache.key.new_empty((shape.rows, heads, size))
        entries = np.zeros(shape.blocks, np.int64)
        arguments = peer.flat_pa_arguments(query, cache, entries, entries, bool(shape.sliced))
        return measure(partial(function, **arguments))


def decode() -> Iterator[Row]:
    """64 sequences of 16 blocks: bytes moved per byte of K and V in use, and operators."""
    shapes = DecodeShape(_SEQUENCES, _BLOCKS, 0), DecodeShape(_SEQUENCES, 0, _BLOCKS)
    programs: dict[str, Callable[[DecodeShape, str], Cost]] = {}
    for wide, level in ((False, Precision.DEFAULT), (True, Precision.FLOAT32)):
        suffix = ", float32 softmax" * wide
        if theirs := peer.installed_flat_pa():
            programs[f"peer{suffix}"] = partial(flat_pa_cost, theirs, fp32_softmax=wide)
        programs[f"ours{suffix}"] = partial(_ours, precision=level)
        programs[f"drop-in{suffix}"] = partial(flat_pa_cost, flat_pa, fp32_softmax=wide)
    programs["ours, exact logits"] = partial(_ours, precision=Precision.EXACT)
    programs["ours, FP8 cache"] = partial(_ours, stored=FP8)
    for name, cost_of in programs.items():
        figures: dict[str, float] = {}
        for shape in shapes:
            for model in _MODELS:
                in_use = kv_bytes(model, _BLOCKS) / (2 if "FP8" in name else 1)
                heads = MODELS[model].head_counts
                figures[f"{shape.path} {heads}"] = cost_of(shape, model).bytes_moved / in_use
            figures[f"{shape.path} operators"] = cost_of(shape, _MODELS[0]).operators
        yield Row({"program": name}, figures=figures)


def warmed_decode(limits: Limits, profile: Profile) -> Iterator[Row]:
    """The same over seeded compact steps, with the padding of each side's default buckets."""
    steps = np.stack(decode_steps(limits), 1)
    theirs = peer.installed_flat_pa()
    buckets = [x for x in design_buckets(limits, Settings(), profile).decode if not x.shared]
    for path in ("contiguous", "gather"):
        sliced = path == "contiguous"
        ours = [shape for shape in buckets if not (shape.gathered if sliced else shape.sliced)]
        peers = [
            DecodeShape(t, b * sliced, b * (not sliced)) for t, b in decode_sizes(limits, sliced)
        ]
        for model in _MODELS if ours else ():
            figures = {"ours": _mean_bytes(steps, ours, model, _ours)}
            if theirs:
                figures["peer"] = _mean_bytes(steps, peers, model, partial(flat_pa_cost, theirs))
            yield Row({"path": path, "heads": MODELS[model].head_counts}, figures=figures)


def prefill(limits: Limits, profile: Profile) -> Iterator[Row]:
    """Multiplications over the needed ones, in the default buckets, at 32/8 heads."""
    planner = Planner(profile, None, design_buckets(limits, Settings(), profile))
    for count, queries, context in _PROMPTS:
        if (
            count * queries <= limits.max_num_batched_tokens
            and queries + context <= limits.longest_sequence
        ):
            figures = prompt_figures(planner, [queries] * count, [context] * count)
            yield Row({"step": f"{count} x {queries} after {context}"}, figures=figures)
    steps = [step for step in prompt_steps(limits) if step.queries.sum() >= 128]
    seeded = [prompt_figures(planner, step.queries, step.contexts) for step in steps]
    for name, summary in (("mean", np.mean), ("worst", np.max)) if seeded else ():
        figures = {key: float(summary([x[key] for x in seeded])) for key in seeded[0]}
        yield Row({"step": f"{name} of {len(seeded)} seeded steps"}, figures=figures)


def prompt_figures(planner: Planner, queries: ArrayLike, contexts: ArrayLike) -> dict[str, float]:
    batch = Batch.compact(np.add(queries, contexts), np.array(queries), BLOCK_SIZE)
    plans = planner.plan(batch, np.zeros_like(batch.seq_lens, bool)).parts
    costs, masks = zip(*(layer_cost(plan.shape) for plan in plans), strict=True)
    _, heads, _, size, *_ = MODELS[_MODELS[0]]
    needed = 2 * heads * size * needed_pairs(batch.query_lens, batch.context_lens).sum()
    return {
        "multiplications": sum(cost.multiplications for cost in costs) / needed,
        "forward passes": len(plans),
        "operators a pass": max(cost.operators for cost in costs),
        "largest tensor, MiB": max(cost.largest_tensor for cost in costs + masks) / 2**20,
        "peak, MiB": max(cost.peak_bytes for cost in costs) / 2**20,
    }


def _ours(shape: DecodeShape, model: str, **options: object) -> Cost:
    return layer_cost(shape, model, **options)[0]


def kv_bytes(model: str, blocks: int) -> int:
    return blocks * BLOCK_SIZE * MODELS[model].numbers_per_token * 2


def _mean_bytes(
    steps: np.ndarray,
    buckets: Sequence[DecodeShape],
    model: str,
    cost_of: Callable[[DecodeShape, str], Cost],
) -> float:
    """All the bytes that the steps move, over all that they use. Each takes its first fit."""
    holds = np.all(np.array([(x.tokens, x.blocks) for x in buckets]) >= steps[:, None], axis=2)
    taken, counts = np.unique(holds.argmax(1)[holds.any(1)], return_counts=True)
    moved = sum(
        n * cost_of(buckets[i], model).bytes_moved for i, n in zip(taken, counts, strict=True)
    )
    return moved / kv_bytes(model, steps[holds.any(1), 1].sum())
