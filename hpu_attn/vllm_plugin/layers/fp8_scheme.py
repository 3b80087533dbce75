"""How a checkpoint stores a layer's FP8 weights, and their way to the form that the device uses."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hpu_attn.cache.layout import FP8
from hpu_attn.device.registry import device_for
from hpu_attn.errors import InputError
from hpu_attn.ops.fp8 import Fp8Weight, rounded_by_row


@dataclass(frozen=True)
class Scheme:
    weights: Literal["tensor", "channel", "block", "unquantized"]  # what has one scale
    inputs: Literal["static", "dynamic", "unquantized"]
    block: tuple[int, int] | None  # rows and columns
    scale_name: str
    maximum: float  # the device's largest FP8 number
    keeps_blocks: bool  # or else a weight in blocks is rounded again, with a scale for each row

    @property
    def block_width(self) -> int | None:
        """That of the weight as it is served."""
        kept = self.keeps_blocks or self.inputs == "unquantized"
        return self.block[1] if self.block and kept else None

    @property
    def input_maximum(self) -> float | None:
        """None where the inputs are not rounded, and the weight is widened in each step instead."""
        return None if self.inputs == "unquantized" or self.block_width else self.maximum

    def scale_shape(self, parts: list[int], columns: int) -> tuple[int, ...]:
        """`parts` are the rows of the checkpoint's matrices that vLLM joins into one."""
        if self.weights == "tensor":
            return (len(parts),)
        height, width = self.block or (1, columns)
        return -(-sum(parts) // height), -(-columns // width)

    def check_cuts(self, name: str, rows: list[int], columns: list[int]) -> None:
        """The sizes are those after which another matrix, or another rank's share, begins."""
        if self.block and (
            any(n % self.block[0] for n in rows) or any(n % self.block[1] for n in columns)
        ):
            raise InputError(
                f"{name} is cut into parts of {rows or columns}, across its FP8 blocks of "
                f"{list(self.block)}. Use a smaller --tensor-parallel-size, or for experts "
                "--enable-expert-parallel."
            )

    def served(self, values: Tensor, scale: Tensor | None, parts: list[int]) -> Fp8Weight:
        """One loaded matrix and its scales, within the device's range."""
        if scale is None:
            return rounded_by_row(values, self.maximum)
        if self.weights == "tensor":
            scale = torch.cat([s.expand(n) for s, n in zip(scale.view(-1), parts, strict=True)])
        elif self.block:
            scale = scale[:, None].expand(-1, self.block[0], -1).flatten(0, 1)[: len(values)]
        else:
            scale = scale.view(-1)
        if self._shrinks > 1:  # On the host, since a Gaudi 2 reads 256 and above as Inf or NaN.
            values = (values.cpu().float() / self._shrinks).to(FP8).to(values.device)
        weight = Fp8Weight(values, scale * self._shrinks, self.block[1] if self.block else None)
        if self.block and not self.block_width:
            return rounded_by_row(weight.dense(torch.float32), self.maximum)
        return weight

    def served_input_scale(self, scale: Tensor) -> Tensor:
        return scale * self._shrinks

    @property
    def _shrinks(self) -> int:
        """Checkpoints are made for a range of 448. Halving rounds only numbers below 1/32."""
        return 2 if self.maximum < torch.finfo(FP8).max else 1


def unloaded_scales(*shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=torch.float32)


def take_scales(layer: nn.Module, name: str, layer_name: str) -> Any:
    """Removes the loaded scales from the layer and returns them, or None if it has none."""
    if (scales := getattr(layer, name, None)) is None:
        return None
    if scales.cpu().isnan().any():  # vLLM checks a quantized checkpoint for nothing that it lacks.
        raise InputError(
            f"The checkpoint lacks {name} for {layer_name}, which its quantization_config calls "
            "for. If the layer is not quantized, list it there among those to ignore."
        )
    delattr(layer, name)
    return scales.data


def set_parameters(layer: nn.Module, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        layer.register_parameter(name, tensor if tensor is None else nn.Parameter(tensor, False))
    # In lazy mode the tensors that these replace would be held until the work is done.
    device_for(next(layer.parameters()).device).runtime.synchronize()
