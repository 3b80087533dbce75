"""gpt-oss's experts in MXFP4, or converted to FP8 as they load.

Each of their tensors holds all of a layer's experts. We take those out of the checkpoint's stream
and cut them for the ranks ourselves, since vLLM's loader cannot convert them.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.config.errors import InputError
from hpu_attn.device.registry import device_for
from hpu_attn.ops.fp8 import Fp8Weight, rounded_by_row
from hpu_attn.ops.fp8_experts import biased_fp8_products
from hpu_attn.ops.mxfp4 import BLOCK, EXPONENT_BIAS, Mxfp4Weight, mxfp4_products
from hpu_attn.vllm_plugin.layers.experts import UnquantizedExperts, first_expert
from hpu_attn.vllm_plugin.layers.parameters import set_parameters
from hpu_attn.vllm_plugin.versions.wrapping import overrides

Weights = Iterable[tuple[str, Tensor]]

_OF_EXPERTS = re.compile(
    r"(?P<layer>.*\.experts)\.(?P<projection>gate_up_proj|down_proj)(?P<end>.*)"
)
_PARAMETERS = {"gate_up_proj": "w13", "down_proj": "w2"}
_NOT_A_NUMBER = 255  # as an exponent


@overrides(adds=["load", "_share_of", "_check_shapes"])
class GptOssExpertsMethod(UnquantizedExperts):
    """The `quant_method` of one layer's experts.

    Args:
        is_mxfp4: whether the checkpoint has them in MXFP4, and not unquantized.
        fp8_maximum: the device's largest FP8 number, if they are served in FP8.
    """

    def __init__(self, layer: Any, is_mxfp4: bool, fp8_maximum: float | None) -> None:
        super().__init__(layer.moe_config)
        self.fp8_maximum = fp8_maximum
        self._is_mxfp4 = is_mxfp4
        self.ends = ("_blocks", "_scales", "_bias") if is_mxfp4 else ("", "_bias")

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        """Each tensor rank has the same number of whole blocks, and the last ones end in zeros."""
        self._hidden = hidden_size
        self._all_inner = intermediate_size_per_partition * self.moe.tp_size
        self._inner = ceil_div(intermediate_size_per_partition, BLOCK) * BLOCK
        shapes = {"w13": (2 * self._inner, hidden_size), "w2": (hidden_size, self._inner)}
        for name, (rows, columns) in shapes.items():
            if self.fp8_maximum:
                values = torch.zeros(num_experts, rows, columns, dtype=FP8)
                scales = torch.ones(num_experts, rows, dtype=torch.float32)
            else:
                values = torch.zeros(num_experts, rows, columns // 2, dtype=torch.uint8)
                shape = num_experts, rows, columns // BLOCK
                scales = torch.full(shape, EXPONENT_BIAS, dtype=torch.uint8)
            bias = torch.zeros(num_experts, rows, dtype=params_dtype)
            tensors = {"weight": values, "weight_scale": scales, "bias": bias}
            set_parameters(layer, **{f"{name}_{end}": tensors[end] for end in tensors})

    def load(self, layer: Any, projection: str, stored: dict[str, Tensor]) -> None:
        """Take this rank's share of a projection's tensors, one expert at a time."""
        self._check_shapes(layer, projection, stored)
        name = _PARAMETERS[projection]
        targets = [
            getattr(layer, f"{name}_{end}").data for end in ("weight", "weight_scale", "bias")
        ]
        runtime = device_for(targets[0].device).runtime
        first = first_expert(layer)
        for number in range(len(targets[0])):
            expert = {end: tensor[first + number].cpu() for end, tensor in stored.items()}
            for target, share in zip(targets, self._share_of(projection, expert), strict=True):
                target[number].copy_(share)
            runtime.synchronize()  # Each copy would otherwise wait in a queue, with its source.

    def _share_of(self, projection: str, expert: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """This rank's values, scales and bias of one expert, as they are served."""
        is_down = projection == "down_proj"

        def cut(tensor: Tensor, axis: int, size: int, filling: int = 0) -> Tensor:
            start = min(self.moe.tp_rank * size, tensor.shape[axis])
            part = tensor.narrow(axis, start, min(size, tensor.shape[axis] - start))
            shape = list(part.shape)
            shape[axis] = size - shape[axis]
            return torch.cat([part, part.new_full(shape, filling)], axis)

        def share(matrix: Tensor, columns_to_one: int = 1, filling: int = 0) -> Tensor:
            if is_down:
                return cut(matrix, 1, self._inner // columns_to_one, filling)
            return cut(matrix, 0, 2 * self._inner, filling)

        bias = expert["_bias"]
        if not is_down:
            bias = share(bias)
        elif self.moe.tp_rank > 0:  # The ranks' results are added up.
            bias = torch.zeros_like(bias)
        if not self._is_mxfp4:
            assert self.fp8_maximum
            rounded = rounded_by_row(share(expert[""].T), self.fp8_maximum)
            return rounded.values, rounded.scale, bias
        packed = Mxfp4Weight(
            values=share(expert["_blocks"].flatten(1), 2),
            exponents=share(expert["_scales"], BLOCK, EXPONENT_BIAS),
        )
        if not self.fp8_maximum:
            return packed.values, packed.exponents, bias
        converted = packed.in_fp8()
        return converted.values, converted.scale, bias

    def _check_shapes(self, layer: Any, projection: str, stored: dict[str, Tensor]) -> None:
        rows = self._hidden if projection == "down_proj" else 2 * self._all_inner
        columns = self._all_inner if projection == "down_proj" else self._hidden
        shapes = {
            "": [columns, rows],
            "_bias": [rows],
            "_blocks": [rows, columns // BLOCK, BLOCK // 2],
            "_scales": [rows, columns // BLOCK],
        }
        for end, tensor in stored.items():
            name = f"{layer.layer_name}.{projection}{end}"
            needed = [self.moe.num_experts, *shapes[end]]
            is_bytes = end in ("_blocks", "_scales")
            if [*tensor.shape] != needed or (tensor.dtype == torch.uint8) != is_bytes:
                raise InputError(
                    f"Its checkpoint's {name} is {[*tensor.shape]} of {tensor.dtype}, where "
                    f"{needed} of {'bytes' if is_bytes else 'floats'} is needed."
                )
            if end == "_scales" and tensor.max() == _NOT_A_NUMBER:
                raise InputError(f"Its checkpoint's {name} is not finite.")

    def process_weights_after_loading(self, layer: Any) -> None:
        gate_up = layer.w13_weight.data, layer.w13_weight_scale.data
        down = layer.w2_weight.data, layer.w2_weight_scale.data
        biases = layer.w13_bias.data, layer.w2_bias.data
        first = first_expert(layer)
        if self.fp8_maximum:
            layer.products = biased_fp8_products(
                Fp8Weight(*gate_up), Fp8Weight(*down), first, biases, self.fp8_maximum
            )
        else:
            layer.products = mxfp4_products(
                Mxfp4Weight(*gate_up), Mxfp4Weight(*down), first, biases
            )


def gpt_oss_layers(model: nn.Module) -> dict[str, Any]:
    """The layers of experts whose weights `load_gpt_oss_experts` loads, by name."""
    modules: list[Any] = list(model.modules())
    return {
        module.layer_name: module
        for module in modules
        if hasattr(module, "w2_weight") and isinstance(module.quant_method, GptOssExpertsMethod)
    }


def load_gpt_oss_experts(layers: dict[str, Any], weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Load the experts' tensors into these layers, and pass on all other weights."""
    waiting: dict[tuple[str, str], dict[str, Tensor]] = {
        (name, projection): {} for name in layers for projection in _PARAMETERS
    }
    for name, tensor in weights:
        if not (match := _OF_EXPERTS.fullmatch(name)):
            yield name, tensor
        elif layer := layers.get(match["layer"]):  # The others are of other pipeline stages.
            key = match["layer"], match["projection"]
            if key not in waiting or match["end"] not in layer.quant_method.ends:
                raise InputError(f"Its checkpoint has {name}, which its config does not call for.")
            waiting[key][match["end"]] = tensor
            if len(waiting[key]) == len(layer.quant_method.ends):
                layer.quant_method.load(layer, match["projection"], waiting.pop(key))
    for (name, projection), found in waiting.items():
        missing = next(end for end in layers[name].quant_method.ends if end not in found)
        raise InputError(f"Its checkpoint lacks {name}.{projection}{missing}.")
