"""What all of doctor's checks share: running in the mode that will serve, and judging a result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hpu_attn.device.base import Device
from hpu_attn.device.graph_backend import Program

# Errors are relative, for each token. A few roundings to bfloat16 come to about a hundredth.
TOLERANCE = 0.04
FP8_TOLERANCE = 0.15  # One rounding to FP8 errs by about 0.03, and a result takes several.


class CheckFailure(Exception):
    """The device gave a wrong result."""


@dataclass(frozen=True)
class Mode:
    """A device, and whether it will serve from graphs."""

    device: Device
    graphs: bool

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device.torch_device, copy=True)

    def prepare(self, program: Program) -> Program:
        return self.device.graphs.capture(program) if self.graphs else program

    def run(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        like: Sequence[Tensor],
    ) -> list[Tensor]:
        """Call `function` on the device. Its results have the shapes of `like`, and become float32.

        A graph is captured on zeros, so one that does not read its new inputs gives wrong results.
        """
        buffers = [self.upload(torch.zeros_like(tensor)) for tensor in inputs]
        outputs = [self.upload(torch.zeros(tensor.shape)) for tensor in like]

        def program() -> None:
            for output, result in zip(outputs, function(*buffers), strict=True):
                output.copy_(result)

        run = self.prepare(program)
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        run()
        self.device.runtime.synchronize()
        return [output.cpu() for output in outputs]

    def compare(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        expected: dict[str, Tensor],
        tolerance: float = TOLERANCE,
    ) -> str:
        """Hold the results of `function` against `expected`, which names each one in order."""
        results = self.run(function, inputs, list(expected.values()))
        errors = [
            checked_error(result, wanted, tolerance, f"{name}, ")
            for result, (name, wanted) in zip(results, expected.items(), strict=True)
        ]
        return f"error {max(errors):.1e}"


def checked_error(result: Tensor, expected: Tensor, tolerance: float, where: str = "") -> float:
    """The largest relative error of any token, in [tokens, ...]. NaN is beyond every tolerance."""
    differences = (result.double() - expected).flatten(1).norm(dim=1)
    error = float((differences / expected.flatten(1).norm(dim=1)).max())
    if not error <= tolerance:
        raise CheckFailure(f"{where}the error is {error:.2g}, where {tolerance} is allowed")
    return error
