"""Loads and runs vLLM's linear layers and routed experts in an int4 checkpoint.

Each tool lists the unquantized layers in its own way, and some not at all. So a layer starts as
the quantization_config suggests, and then takes the form of the weights that it is given.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.utils import set_weight_attrs

from hpu_attn.config.errors import InputError
from hpu_attn.ops.int4 import Int4Weight, int4_linear, repacked
from hpu_attn.ops.int4_experts import int4_products
from hpu_attn.ops.int4_matrix import GROUP_SIZES, Int4Matrix, joined_width, served_group_size
from hpu_attn.vllm_plugin.layers.experts import UnquantizedExperts, activation_of, first_expert
from hpu_attn.vllm_plugin.layers.parameters import (
    FEWER_RANKS,
    WHOLE_EXPERTS,
    set_parameters,
    unset_mark,
)
from hpu_attn.vllm_plugin.translation.four_bit import WHOLE_ROW
from hpu_attn.vllm_plugin.versions.wrapping import overrides


class _Share:
    """One rank's `columns` of a matrix or stack that has `all_columns`, while it is loaded.

    Its `group_size` is None if it is unquantized. A rank that would get part of a group has smaller
    groups than the checkpoint.
    """

    def __init__(
        self, name: str, columns: int, all_columns: int, dtype: torch.dtype, way_out: str
    ) -> None:
        self._name = name
        self._columns = columns
        self._all_columns = all_columns
        self._dtype = dtype
        self._way_out = way_out
        self._has_begun = False
        self.group_size: int | None = None

    def expecting(self, group_size: int | None, *rows: int) -> Tensor:
        """Make room for groups of this size. The zeros serve if no weights are loaded."""
        if group_size == WHOLE_ROW:
            group_size = self._all_columns
        if group_size and served_group_size(group_size, self._all_columns):
            self.group_size = self._served(group_size)
        return torch.zeros(*rows, self._width, dtype=self._stored_dtype)

    def watching(self, load: Callable[..., Any]) -> Callable[..., Any]:
        """Give a weight loader that fits its parameter to the first weight that it gets."""

        @wraps(load)
        def load_as_stored(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
            stored_size = self._stored_group_size(loaded_weight)
            self._settle(param, self._served(stored_size) if stored_size else None)
            if stored_size and self.group_size and stored_size != self.group_size:
                matrix = Int4Matrix.of_joined(loaded_weight, stored_size)
                loaded_weight = matrix.regrouped(stored_size, self.group_size).joined()
            return load(param, loaded_weight, *args, **kwargs)

        return load_as_stored

    def repack(self, layer: nn.Module, name: str) -> Int4Weight:
        """Replace the layer's loaded parameter with the tensors that its device reads."""
        assert self.group_size
        loaded = getattr(layer, name)
        weight = repacked(loaded.data, self.group_size, self._dtype, loaded.device)
        loaded.data = loaded.data.new_empty(0)  # A model's loader may still hold the parameter.
        names = name, f"{name}_scale", f"{name}_zero_point"
        set_parameters(layer, **dict(zip(names, weight, strict=True)))
        return weight

    @property
    def _width(self) -> int:
        return joined_width(self._columns, self.group_size) if self.group_size else self._columns

    @property
    def _stored_dtype(self) -> torch.dtype:
        return torch.int32 if self.group_size else self._dtype

    def _settle(self, param: Tensor, group_size: int | None) -> None:
        if group_size != self.group_size:
            if self._has_begun:
                raise InputError(
                    f"The matrices of {self._name} are not quantized alike in its checkpoint, but "
                    "they are multiplied as one."
                )
            self.group_size = group_size
            shape = (*param.shape[:-1], self._width)
            dtype = self._stored_dtype
            param.data = torch.full(shape, unset_mark(dtype), dtype=dtype, device=param.device)
        self._has_begun = True

    def _stored_group_size(self, loaded: Tensor) -> int | None:
        if loaded.dtype != torch.int32:
            return None
        for size in GROUP_SIZES:
            is_whole = self._all_columns % size == 0
            if is_whole and loaded.shape[-1] == joined_width(self._all_columns, size):
                return size
        raise InputError(
            f"Its checkpoint's {self._name} lacks {self._all_columns} columns of int4."
        )

    def _served(self, stored_size: int) -> int:
        if size := served_group_size(stored_size, self._columns):
            return size
        raise InputError(
            f"Each rank would get {self._columns} columns of {self._name}, but int4 needs a "
            f"multiple of {GROUP_SIZES[0]}. Use {self._way_out}."
        )


@overrides()
@register_weight_loader_v2_supported_method
class Int4Linears(LinearMethodBase):
    """A layer's `quant_method`. It leaves `weight`, `weight_scale` and `weight_zero_point`."""

    def __init__(self, described_group_size: int | None) -> None:
        self._described_group_size = described_group_size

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
        columns = input_size_per_partition
        self.rows = sum(output_partition_sizes)
        self.columns = columns
        self._share = _Share(layer.prefix, columns, input_size, params_dtype, FEWER_RANKS)
        layer.weight = parameter.ModelWeightParameter(
            data=self._share.expecting(self._described_group_size, self.rows),
            output_dim=0,
            input_dim=1,
            weight_loader=self._share.watching(attributes["weight_loader"]),
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._share.group_size:
            self._share.repack(layer, "weight")
        else:
            layer.quant_method = UnquantizedLinearMethod()
            layer.quant_method.process_weights_after_loading(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = Int4Weight(layer.weight, layer.weight_scale, layer.weight_zero_point)
        return int4_linear(x, weight, self.rows, bias)


@overrides()
class Int4ExpertsMethod(UnquantizedExperts):
    """The `quant_method` of a layer's routed experts. vLLM calls gate and up w13, and down w2."""

    def __init__(self, layer: Any, described_group_size: int | None) -> None:
        if layer.moe_config.has_bias:
            raise InputError("hpu_attn does not support int4 experts with biases.")
        super().__init__(layer.moe_config)
        self._described_group_size = described_group_size

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        name = layer.layer_name
        self._gate_up = _Share(name, hidden_size, hidden_size, params_dtype, WHOLE_EXPERTS)
        self._down = _Share(name, inner, inner * self.moe.tp_size, params_dtype, WHOLE_EXPERTS)
        matrices = ("w13_weight", self._gate_up, 2 * inner), ("w2_weight", self._down, hidden_size)
        for name, share, rows in matrices:
            room = share.expecting(self._described_group_size, num_experts, rows)
            layer.register_parameter(name, nn.Parameter(room, False))
            loader = share.watching(attributes["weight_loader"])
            set_weight_attrs(getattr(layer, name), attributes | {"weight_loader": loader})

    def process_weights_after_loading(self, layer: Any) -> None:
        if not (self._gate_up.group_size or self._down.group_size):
            super().process_weights_after_loading(layer)
            return
        if not (self._gate_up.group_size and self._down.group_size):
            raise InputError(
                f"Only some projections of the experts in {layer.layer_name} are int4."
            )
        gate_up = self._gate_up.repack(layer, "w13_weight")
        down = self._down.repack(layer, "w2_weight")
        layer.products = int4_products(gate_up, down, first_expert(layer), activation_of(layer))
