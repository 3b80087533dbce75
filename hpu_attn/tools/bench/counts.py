"""What the program that a Gaudi runs costs, by the cost meter. Nothing here is timed."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import torch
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
from hpu_attn.attention.planning.step_time import StepTime, needed_pairs
from hpu_attn.compat import flat_pa
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Precision, Settings
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.meter import Cost, measure
from hpu_attn.cost.model_size import LLAMA_3_8B, ModelSize
from hpu_attn.tools.bench import peer
from hpu_attn.tools.bench.cases import BLOCK_SIZE, MODELS, Model, model_of
from hpu_attn.tools.bench.results import Row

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


def default_planner(limits: Limits, profile: Profile, model: ModelSize = LLAMA_3_8B) -> Planner:
    """Make the planner of a server of this model, with its default buckets."""
    time = StepTime(CardTime(profile, model), BLOCK_SIZE)
    return Planner(time, None, design_buckets(limits, Settings(), time))


def shapes_that_run(planner: Planner, batch: Batch, decoding: bool) -> list[Shape]:
    """List the parts of a step's attention. A whole graph also runs those that the step lacks."""
    plan = planner.plan(batch, np.full(len(batch.seq_lens), decoding))
    if plan.bucket and not plan.bucket.is_cut:
        return list(plan.bucket.parts)
    return [part.shape for part in plan.parts]


def is_within(batch: Batch, limits: Limits) -> bool:
    return bool(
        len(batch.seq_lens) <= limits.max_num_seqs
        and batch.seq_lens.max() <= limits.max_model_len
        and batch.query_lens.sum() <= limits.max_num_batched_tokens
        and batch.blocks.max() < limits.num_blocks
    )


def prefill(limits: Limits, profile: Profile) -> Iterator[Row]:
    """Multiplications over the needed ones, in the default buckets, at 32/8 heads."""
    planner = default_planner(limits, profile)
    _, heads, _, size, *_ = MODELS[_MODELS[0]]
    for count, queries, context in _PROMPTS:
        query_lens = np.full(count, queries)
        batch = Batch.compact(query_lens + context, query_lens, BLOCK_SIZE)
        if not is_within(batch, limits):
            continue
        shapes = shapes_that_run(planner, batch, decoding=False)
        costs = [layer_cost(shape)[0] for shape in shapes]
        masks = [layer_cost(shape)[1] for shape in shapes]
        needed = 2 * heads * size * count * needed_pairs(queries, context)
        figures = {
            "multiplications": sum(cost.multiplications for cost in costs) / needed,
            "parts": len(shapes),
            "largest tensor, MiB": max(cost.largest_tensor for cost in costs + masks) / 2**20,
            "peak, MiB": max(cost.peak_bytes for cost in costs) / 2**20,
        }
        yield Row({"step": f"{count} x {queries} after {context}"}, figures=figures)


def _ours(shape: DecodeShape, model: str, **options: object) -> Cost:
    return layer_cost(shape, model, **options)[0]


def kv_bytes(model: str, blocks: int) -> int:
    return blocks * BLOCK_SIZE * MODELS[model].numbers_per_token * 2
