"""Finds the scales of an FP8 cache that a checkpoint lacks, by running the model on a text."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.fp8 import fp8_max
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.engine.groups.base import Layers
from hpu_attn.engine.groups.paged import KvScales, attention_layers
from hpu_attn.engine.model import Model, Ranks
from hpu_attn.engine.options import Options
from hpu_attn.engine.runner import Runner
from hpu_attn.engine.sampling import SamplerConfig, SamplingParams
from hpu_attn.engine.step import NewRequest, Step

_HEADROOM = 4  # Other texts may bring numbers so many times as large, before any saturates.
# Below this peak most numbers would be subnormal, where FP8 has fewer bits.
_LEAST_PEAK = 1 / 8
_RAISED_PEAK = 2.0
_BLOCK_SIZE = 16


def scale_for(peak: float, maximum: float) -> float:
    """The scale for numbers as large as `peak`, in an FP8 format that ends at `maximum`.

    It is a power of two. So it rounds nothing, and machines whose peaks differ a little agree.
    """
    highest = maximum / _HEADROOM
    if peak == 0 or _LEAST_PEAK <= peak <= highest:
        return 1.0
    target = highest if peak > highest else _RAISED_PEAK
    return 2.0 ** math.ceil(math.log2(peak / target))


@torch.inference_mode()
def calibrate(
    model: Model, options: Options, ranks: Ranks, tokens: Sequence[int], longest_chunk: int
) -> None:
    """Give scales to each layer that has none. All ranks call it, with the same tokens."""
    _fill_caches(model, options, ranks, tokens, longest_chunk)
    layers = attention_layers(model.layers).values()
    if not layers:  # A stage of a hybrid model may have none, and only passes the tokens on.
        return
    peaks = torch.stack([_peaks(layer.cache, len(tokens)) for layer in layers]).cpu()
    peaks = ranks.agree_each(peaks)
    maximum = fp8_max(options.profile)
    found = {}
    for layer, (key_peak, value_peak) in zip(layers, peaks.tolist(), strict=True):
        if layer.checkpoint_scales is None:
            found[layer] = KvScales(scale_for(key_peak, maximum), scale_for(value_peak, maximum))
    if len(found) == len(layers) and set(found.values()) == {KvScales(1, 1)}:
        return  # Then no step has to apply any.
    # Scales of 1 are given too, so that all layers still share one compiled graph.
    for layer, scales in found.items():
        layer.calibrated_scales = scales


def calibrated_scales(layers: Layers) -> dict[str, tuple[float, float]]:
    """Give the scales of K and V that `calibrate` has set, by layer."""
    return {
        name: (layer.calibrated_scales.key, layer.calibrated_scales.value)
        for name, layer in attention_layers(layers).items()
        if layer.calibrated_scales
    }


def _fill_caches(
    model: Model, options: Options, ranks: Ranks, tokens: Sequence[int], longest_chunk: int
) -> None:
    """Run the tokens as one prompt. Each layer is left with a cache in the model's own dtype."""
    length = len(tokens)
    blocks = ceil_div(length, _BLOCK_SIZE)
    chunk = min(length, longest_chunk)
    runner = Runner(
        model,
        replace(
            options, cache_dtype=model.dtype, graphs=False, bucketing=False, remaps_blocks=False
        ),
        Limits(1, length, chunk, blocks, _BLOCK_SIZE),
        SamplerConfig(vocab_size=1, max_requests=1),  # Nothing is sampled.
        ranks=ranks,
        allocated_blocks=blocks,
    )
    request = "calibration"
    for start in range(0, length, chunk):
        step = Step([request], np.array([start]), np.array([min(chunk, length - start)]))
        if start == 0:
            step.new = {request: NewRequest(SamplingParams(temperature=0), length)}
            step.block_tables = {request: [range(blocks)]}
            step.histories = {request: tokens}
        runner.prepare(step)
        runner.forward()


def _peaks(cache: KVCache, tokens: int) -> Tensor:
    """The largest finite sizes in K and in V. A latent is both, and so has one scale."""
    peaks = [stored[:tokens].float().nan_to_num(0, 0, 0).abs().amax() for stored in cache.stored]
    return torch.stack([peaks[0], peaks[-1]])
