"""Loads and runs vLLM's linear layers with FP8 weights."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.ops.fp8 import Fp8Weight, fp8_linear
from hpu_attn.vllm_plugin.layers.fp8_scheme import (
    Scheme,
    StoredWeights,
    drop_scales,
    take_scales,
    unloaded_scales,
)
from hpu_attn.vllm_plugin.layers.parameters import FEWER_RANKS, set_parameters
from hpu_attn.vllm_plugin.versions.wrapping import overrides


@overrides(adds=["weight_of"])
@register_weight_loader_v2_supported_method
class Fp8Linears(LinearMethodBase):
    """A layer's `quant_method`. It leaves `weight`, `weight_scale` and `input_scale` there."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self._finished = False
        # vLLM then makes room for one layer's unquantized weight at a time.
        self.uses_meta_device = scheme.converts

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        scheme = self.scheme
        rows = sum(output_partition_sizes)
        columns = input_size_per_partition
        if columns < input_size:
            scheme.check_share(layer.prefix, columns, FEWER_RANKS)
        load = attributes["weight_loader"]
        self._stored = StoredWeights(layer.prefix, params_dtype)
        if scheme.converts:
            layer.weight = _matrix(
                torch.empty(rows, columns, dtype=params_dtype, device="meta"), load
            )
            initialize_online_processing(layer)
            return
        layer.weight = _matrix(torch.empty(rows, columns, dtype=FP8), self._stored.watching(load))
        scales = unloaded_scales(rows, scheme.scales_per_row(columns))
        if scheme.stored_block_width:
            layer.weight_scale = _matrix(scales, load)
        else:  # Ranks that share out the columns have the same scales.
            layer.weight_scale = parameter.ChannelQuantScaleParameter(
                data=scales, output_dim=0, weight_loader=load
            )
        if scheme.inputs == "static":
            layer.input_scale = parameter.PerTensorScaleParameter(
                data=unloaded_scales(len(output_partition_sizes)), weight_loader=load
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._finished:  # vLLM calls twice for a layer that it converts during loading.
            return
        self._finished = True
        scheme = self.scheme
        if self._stored.are_unquantized:
            drop_scales(layer)
            layer.quant_method = UnquantizedLinearMethod()
            layer.quant_method.process_weights_after_loading(layer)
            return
        scales = take_scales(layer, "weight_scale", layer.prefix)
        values, scales, _ = scheme.served(layer.weight.data, scales)
        if (input_scale := take_scales(layer, "input_scale", layer.prefix)) is not None:
            input_scale = scheme.served_input_scale(input_scale.amax())  # The parts share an input.
        set_parameters(layer, weight=values, weight_scale=scales, input_scale=input_scale)

    def weight_of(self, layer: Any) -> Fp8Weight:
        return Fp8Weight(layer.weight, layer.weight_scale, self.scheme.block_width)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = self.weight_of(layer)
        maximum = self.scheme.input_maximum
        return fp8_linear(x, weight, layer.input_scale, maximum, layer.params_dtype, bias)


def _matrix(data: Tensor, load: Any) -> Any:
    """A parameter that vLLM's loaders cut for the ranks along either axis."""
    return parameter.ModelWeightParameter(data=data, output_dim=0, input_dim=1, weight_loader=load)
