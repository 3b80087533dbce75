"""Chooses how a checkpoint's tensors are read on their way to the model's own loader."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts

from hpu_attn.vllm_plugin.layers.experts import first_expert
from hpu_attn.vllm_plugin.layers.fp8_checkpoint import Weights, fp8_reader, is_widened
from hpu_attn.vllm_plugin.layers.gpt_oss_experts import gpt_oss_layers, load_gpt_oss_experts
from hpu_attn.vllm_plugin.layers.int4_checkpoint import Int4Reader
from hpu_attn.vllm_plugin.translation.four_bit import description_of, four_bit_format
from hpu_attn.vllm_plugin.versions.wrapping import replaced


@contextmanager
def reading_quantized_layouts(model: Any, config: VllmConfig) -> Iterator[None]:
    """Within it the model's `load_weights` takes any layout of a quantized checkpoint."""
    if (read := _reader_for(model, config)) is None:
        yield
        return
    load_weights = model.load_weights
    with replaced(model, "load_weights", lambda *args: load_weights(read(*args))):
        yield


def _reader_for(model: nn.Module, config: VllmConfig) -> Callable[[Weights], Weights] | None:
    if layers := gpt_oss_layers(model):
        return partial(load_gpt_oss_experts, layers)
    described = description_of(config.model_config)
    stored = four_bit_format(config.model_config)
    if stored is None:
        return fp8_reader(model, config) if described else None
    held = range(0)
    are_quantized = True
    for layer in model.modules():
        if isinstance(layer, RoutedExperts):
            first = first_expert(layer)
            held = range(first, first + layer.local_num_experts)
            are_quantized = layer.quant_config is not None
    widened = partial(is_widened, experts_are_quantized=are_quantized)
    return Int4Reader(stored, described, held, widened, config.model_config.dtype).read
