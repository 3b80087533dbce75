"""Hands the model's linear layers to the device, where it has a faster form of them."""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase

from hpu_attn.device.base import Device
from hpu_attn.device.operators import Linear


class _Packed(NamedTuple):
    """Stands in for a layer's `quant_method`, through which vLLM multiplies."""

    linear: Linear

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.linear(x, bias)


def pack_linears(model: Any, device: Device) -> None:
    """The LM head stays as it is: it often shares its weight with the embedding."""
    for layer in model.modules():
        if isinstance(layer, LinearBase) and (linear := device.ops.packed_linear(layer.weight)):
            layer.quant_method = _Packed(linear)
            layer.weight.data = layer.weight.new_empty(0)
