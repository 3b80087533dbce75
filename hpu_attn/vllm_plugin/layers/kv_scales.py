"""Gives the scales that a checkpoint has for an FP8 cache to the engine's layers."""

from collections.abc import Collection
from typing import Any


def use_kv_scales(attentions: Collection[Any]) -> None:
    """vLLM has loaded them into its Attention layers, and left 1 where there are none."""
    scales = [(layer._k_scale_float, layer._v_scale_float) for layer in attentions]
    if all(pair == (1, 1) for pair in scales):
        return
    # Every layer gets tensors then, so that all still share one compiled graph.
    for layer, pair in zip(attentions, scales, strict=True):
        layer.impl.layer.set_scales(*pair)
