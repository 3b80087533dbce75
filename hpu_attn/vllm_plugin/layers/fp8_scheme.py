"""How a checkpoint stores a layer's FP8 weights, and their way to the form that the device uses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.config.errors import InputError
from hpu_attn.ops.fp8 import Fp8Weight, needs_halving, rounded_by_row
from hpu_attn.vllm_plugin.layers.parameters import unset_mark

_NUMBERS_AT_ONCE = 2**26


@dataclass(frozen=True)
class Scheme:
    """A weight's scales come as [rows, blocks of columns]: see `fp8_checkpoint`."""

    converts: bool  # whether the checkpoint is unquantized, and is rounded as it loads
    inputs: Literal["static", "dynamic", "unquantized"]
    stored_block_width: int | None  # the columns that share a scale, if not all do
    maximum: float  # the device's largest FP8 number
    keeps_blocks: bool  # or else a weight in blocks is rounded again, with a scale for each row

    @property
    def block_width(self) -> int | None:
        """That of the weight as it is served."""
        kept = self.keeps_blocks or self.inputs == "unquantized"
        return self.stored_block_width if kept else None

    @property
    def input_maximum(self) -> float | None:
        """None where the inputs are not rounded, and the weight is widened in each step instead."""
        return None if self.inputs == "unquantized" or self.block_width else self.maximum

    def scales_per_row(self, columns: int) -> int:
        return ceil_div(columns, self.stored_block_width or columns)

    def check_share(self, name: str, columns: int, way_out: str) -> None:
        """`columns` is one tensor rank's share of a matrix's inputs."""
        if self.stored_block_width and columns % self.stored_block_width:
            raise InputError(
                f"Each rank would get {columns} columns of {name}, which cuts its FP8 blocks of "
                f"{self.stored_block_width}. Use {way_out}."
            )

    def served(self, values: Tensor, scale: Tensor | None) -> Fp8Weight:
        """A loaded matrix, or a stack of them, and its scales, as the device multiplies them."""
        if scale is None:
            return self._rounded_in_parts(values, None)
        if not self.stored_block_width:
            scale = scale.squeeze(-1)
        if self.block_width == self.stored_block_width:
            return Fp8Weight(values, scale, self.block_width)
        return self._rounded_in_parts(values, scale)

    def _rounded_in_parts(self, values: Tensor, block_scale: Tensor | None) -> Fp8Weight:
        """With a scale for each row. A float32 copy of all of a layer's experts may not fit."""
        fitting = max(1, _NUMBERS_AT_ONCE // values.shape[1:].numel())
        step = len(values) if values.is_meta else fitting
        parts = []
        for start in range(0, len(values), step):
            part = values[start : start + step]
            if block_scale is not None:
                scale = block_scale[start : start + step]
                part = Fp8Weight(part, scale, self.stored_block_width).dense(torch.float32)
            parts.append(rounded_by_row(part, self.maximum))
        if len(parts) == 1:
            return parts[0]
        return Fp8Weight(torch.cat([x.values for x in parts]), torch.cat([x.scale for x in parts]))

    def served_input_scale(self, scale: Tensor) -> Tensor:
        return scale * 2 if needs_halving(self.maximum) else scale


class StoredWeights:
    """Learns from a layer's weights, as they load, whether the checkpoint has them in FP8.

    Its quantization_config may not tell: it lists the exceptions under the names of the tool that
    wrote it, and leaves out a router or experts that were no linear layers to that tool.
    """

    def __init__(self, layer_name: str, dtype: torch.dtype) -> None:
        self._layer_name = layer_name
        self._dtype = dtype
        self._in_fp8: set[bool] = set()

    @property
    def are_unquantized(self) -> bool:
        return False in self._in_fp8

    def watching(self, load: Callable[..., Any]) -> Callable[..., Any]:
        """Gives a weight loader that widens its parameter for a weight that is not in FP8."""

        @wraps(load)
        def load_as_stored(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._in_fp8.add(loaded_weight.dtype == FP8)
            if len(self._in_fp8) > 1:
                raise InputError(
                    f"Its checkpoint has only some of the matrices of {self._layer_name} in FP8, "
                    "but they are multiplied as one."
                )
            if self.are_unquantized and param.dtype == FP8:
                param.data = torch.full_like(param.data, unset_mark(self._dtype), dtype=self._dtype)
            return load(param, loaded_weight, *args, **kwargs)

        return load_as_stored


def unloaded_scales(*shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=torch.float32)


def take_scales(layer: nn.Module, name: str, layer_name: str) -> Any:
    """Removes the loaded scales from the layer and returns them, or None if it has none."""
    if (scales := getattr(layer, name, None)) is None:
        return None
    if scales.cpu().isnan().any():  # vLLM checks a quantized checkpoint for nothing that it lacks.
        raise InputError(
            f"Its checkpoint lacks {name} for {layer_name}, though its configuration calls for it."
        )
    delattr(layer, name)
    return scales.data


def drop_scales(layer: nn.Module) -> None:
    """For a layer whose weights turn out to be unquantized."""
    for name, _ in list(layer.named_parameters(recurse=False)):
        if name.endswith(("weight_scale", "input_scale")):
            delattr(layer, name)
