"""Loads the experts of vLLM's mixture-of-experts layers with FP8 weights."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.utils import set_weight_attrs

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.config.errors import InputError
from hpu_attn.ops.fp8 import Fp8Weight
from hpu_attn.ops.fp8_experts import Fp8Experts
from hpu_attn.vllm_plugin.layers.experts import UnquantizedExperts, activation_of, first_expert
from hpu_attn.vllm_plugin.layers.fp8_scheme import (
    Scheme,
    StoredWeights,
    drop_scales,
    take_scales,
    unloaded_scales,
)
from hpu_attn.vllm_plugin.layers.parameters import WHOLE_EXPERTS, set_parameters
from hpu_attn.vllm_plugin.versions.wrapping import overrides


@overrides(adds=["_served"])
class Fp8ExpertsMethod(UnquantizedExperts):
    """The `quant_method` of a layer's routed experts. vLLM calls gate and up w13, and down w2."""

    def __init__(self, layer: Any, scheme: Scheme) -> None:
        if layer.moe_config.has_bias:
            raise InputError(
                "hpu_attn does not support a checkpoint of FP8 experts with biases. Serve the "
                "model as it was published, with --quantization fp8."
            )
        super().__init__(layer.moe_config)
        self.scheme = scheme
        self.uses_meta_device = scheme.converts

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        scheme = self.scheme
        inner = intermediate_size_per_partition
        if self.moe.tp_size > 1:
            scheme.check_share(layer.layer_name, inner, WHOLE_EXPERTS)
        self._stored = StoredWeights(layer.layer_name, params_dtype)
        load = attributes["weight_loader"]
        # The loader takes from `quant_method` how to cut scales.
        attributes["quant_method"] = "block" if scheme.stored_block_width else "channel"

        def add(name: str, data: Tensor, loader: Any = load) -> None:
            layer.register_parameter(name, nn.Parameter(data, False))
            set_weight_attrs(getattr(layer, name), attributes | {"weight_loader": loader})

        for name, rows, columns in (("w13", 2 * inner, hidden_size), ("w2", hidden_size, inner)):
            shape = num_experts, rows, columns
            if scheme.converts:
                add(f"{name}_weight", torch.empty(shape, dtype=params_dtype, device="meta"))
                continue
            add(f"{name}_weight", torch.empty(shape, dtype=FP8), self._stored.watching(load))
            scales = unloaded_scales(num_experts, rows, scheme.scales_per_row(columns))
            add(f"{name}_weight_scale", scales)
            if scheme.inputs == "static":
                add(f"{name}_input_scale", unloaded_scales(num_experts))
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "products"):  # vLLM calls twice for a layer that it converts as it loads.
            return
        if self._stored.are_unquantized:
            drop_scales(layer)
            super().process_weights_after_loading(layer)
            return
        scheme = self.scheme
        input_scale = None
        inner_scales = None
        if scheme.inputs == "static":
            outer, inner_scales = (
                scheme.served_input_scale(take_scales(layer, name, layer.layer_name))
                for name in ("w13_input_scale", "w2_input_scale")
            )
            input_scale = outer.amax()
        gate_up = self._served(layer, "w13")
        down = self._served(layer, "w2")
        layer.products = Fp8Experts(
            gate_up,
            down,
            input_scale,
            inner_scales,
            scheme.input_maximum,
            first_expert(layer),
            activation_of(layer),
        ).products()

    def _served(self, layer: Any, name: str) -> Fp8Weight:
        scales = take_scales(layer, f"{name}_weight_scale", layer.layer_name)
        weight = self.scheme.served(getattr(layer, f"{name}_weight").data, scales)
        served = {f"{name}_weight": weight.values, f"{name}_weight_scale": weight.scale}
        set_parameters(layer, **served)
        # Other ranks' experts may still follow in the checkpoint. The loader passes over them.
        getattr(layer, f"{name}_weight").weight_loader = layer.weight_loader
        return weight
