"""Loads and runs vLLM's linear layers with FP8 weights."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from hpu_attn.cache.layout import FP8
from hpu_attn.ops.fp8 import Fp8Weight, fp8_linear
from hpu_attn.vllm_plugin.layers.fp8_scheme import (
    Scheme,
    set_parameters,
    take_scales,
    unloaded_scales,
)

# The class of a scale, and the axes along which vLLM's loaders cut it for the ranks.
_SCALES = {
    "tensor": (parameter.PerTensorScaleParameter, {}),
    "channel": (parameter.ChannelQuantScaleParameter, {"output_dim": 0}),
    "block": (parameter.BlockQuantScaleParameter, {"output_dim": 0, "input_dim": 1}),
}


@register_weight_loader_v2_supported_method
class Fp8Linears(LinearMethodBase):
    """A layer's `quant_method`. It leaves `weight`, `weight_scale` and `input_scale` there."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme, self._finished = scheme, False
        # vLLM then makes room for one layer's unquantized weight at a time.
        self.uses_meta_device = scheme.weights == "unquantized"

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
        scheme, parts, columns = self.scheme, output_partition_sizes, input_size_per_partition
        rows = parts if sum(parts) < output_size else parts[:-1]
        scheme.check_cuts(layer.prefix, rows, [columns] if columns < input_size else [])
        self._parts, layer.weight_block_size = parts, scheme.block

        def add(name: str, data: Tensor, kind: Any, axes: dict[str, int]) -> None:
            loader = attributes["weight_loader"]
            layer.register_parameter(name, kind(data=data, weight_loader=loader, **axes))

        dtype, device = (params_dtype, "meta") if self.uses_meta_device else (FP8, None)
        weight = torch.empty(sum(parts), columns, dtype=dtype, device=device)
        add("weight", weight, parameter.ModelWeightParameter, {"output_dim": 0, "input_dim": 1})
        if self.uses_meta_device:
            initialize_online_processing(layer)
        else:
            scales = unloaded_scales(*scheme.scale_shape(parts, columns))
            add(scheme.scale_name, scales, *_SCALES[scheme.weights])
        if scheme.inputs == "static":
            add("input_scale", unloaded_scales(len(parts)), *_SCALES["tensor"])

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._finished:  # vLLM calls twice for a layer that it converts during loading.
            return
        self._finished, scheme = True, self.scheme
        scales = take_scales(layer, scheme.scale_name, layer.prefix)
        values, scales, _ = scheme.served(layer.weight.data, scales, self._parts)
        if (input_scale := take_scales(layer, "input_scale", layer.prefix)) is not None:
            input_scale = scheme.served_input_scale(input_scale.amax())  # The parts share an input.
        set_parameters(layer, weight=values, weight_scale=scales, input_scale=input_scale)

    def weight_of(self, layer: Any) -> Fp8Weight:
        return Fp8Weight(layer.weight, layer.weight_scale, self.scheme.block_width)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, maximum = self.weight_of(layer), self.scheme.input_maximum
        return fp8_linear(x, weight, layer.input_scale, maximum, layer.params_dtype, bias)
