"""The weights of the model's linear layers: as plain matrices, or in a device's faster form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase

from hpu_attn.device.base import Device
from hpu_attn.device.operators import Linear
from hpu_attn.vllm_plugin.layers.fp8_linears import Fp8Linears
from hpu_attn.vllm_plugin.layers.int4_layers import Int4Linears
from hpu_attn.vllm_plugin.versions.wrapping import replace


class _Packed(NamedTuple):
    """Stands in for a layer's `quant_method`, through which vLLM multiplies."""

    linear: Linear

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.linear(x, bias)


def dense_weight(layer: Any) -> Tensor:
    """This rank's weight as [out, in], in the model's dtype. Call it before `pack_linears`."""
    if isinstance(layer.quant_method, Fp8Linears):
        return layer.quant_method.weight_of(layer).dense(layer.params_dtype)
    if isinstance(method := layer.quant_method, Int4Linears):
        identity = torch.eye(method.columns, dtype=layer.params_dtype).to(layer.weight.device)
        return method.apply(layer, identity).T
    return layer.weight.detach()


def pack_linears(model: Any, device: Device) -> None:
    """The LM head stays as it is: it often shares its weight with the embedding."""
    for layer in model.modules():
        if isinstance(layer, LinearBase) and (linear := device.ops.packed_linear(layer.weight)):
            replace(layer, "quant_method", _Packed(linear))
            layer.weight.data = layer.weight.new_empty(0)
