"""The weights of the model's linear layers as plain matrices."""

from typing import Any

import torch
from torch import Tensor

from hpu_attn.vllm_plugin.layers.fp8_linears import Fp8Linears
from hpu_attn.vllm_plugin.layers.int4_layers import Int4Linears


def dense_weight(layer: Any) -> Tensor:
    """This rank's weight as [out, in], in the model's dtype. Call it before `use_cpu_layers`."""
    if isinstance(layer.quant_method, Fp8Linears):
        return layer.quant_method.weight_of(layer).dense(layer.params_dtype)
    if isinstance(method := layer.quant_method, Int4Linears):
        identity = torch.eye(method.columns, dtype=layer.params_dtype).to(layer.weight.device)
        return method.apply(layer, identity).T
    return layer.weight.detach()
