"""The seam between the tensor program and the hardware."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpu_attn.device.graphs import Program

Linear = Callable[[Tensor, Tensor | None], Tensor]  # takes the input and the bias


class Memory(NamedTuple):
    free: int
    total: int


class Device(ABC):
    dist_backend: str
    graph_backend = "make_fx"  # what `capture` uses, for reports
    graphs_by_default = False
    # Whether each graph holds memory of its own, so that a budget can stop further captures.
    graphs_hold_memory = True
    # Habana's own operators, as in torch.ops.hpu, where the device has them.
    hpu_ops: Any = None
    # Makes each module a graph of its own, which those of the same class and shapes share. Only a
    # device whose graphs take their tensors as arguments has it.
    compile_regions: Callable[[Iterable[nn.Module]], None] | None = None

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    @abstractmethod
    def profile_name(self) -> str:
        """The shipped profile that describes this device."""

    @abstractmethod
    def capture(self, program: Program) -> Program:
        """Record `program`, which may run in the process, and return what replays it."""

    @abstractmethod
    def memory(self) -> Memory:
        """Bytes, now."""

    def bytes_in_use(self) -> int:
        """By this process."""
        free, total = self.memory()
        return total - free

    def peak_memory(self, program: Program) -> int:
        """Run `program`, and return the most bytes that it held beyond those in use before."""
        raise NotImplementedError(f"{self.torch_device} does not track its peak memory.")

    def usable_memory(self, largest_step: Program, utilization: float, least: int) -> int:
        """Bytes for the cache and the graphs, given that the cache needs `least` to be of use."""
        # Read first: the runtime keeps a step's workspace, which the peak counts already.
        free = self.memory().free
        return max(0, int((free - self.peak_memory(largest_step)) * utilization))

    def float32_product(self, left: Tensor, right: Tensor) -> Tensor:
        """The matrix product of two bfloat16 tensors, in float32."""
        return left.float() @ right.float()

    def compiling_only(self) -> AbstractContextManager[object]:
        """Within it the device may compile programs without running them, which is quicker."""
        return nullcontext()

    def packed_linear(self, weight: Tensor) -> Linear | None:
        """A faster torch.nn.functional.linear for this weight, which it copies, if there is one."""
        return None

    def copy_rows(self, target: Tensor, rows: Tensor, source: Tensor) -> None:
        """target[rows] = source, in place."""
        target.index_copy_(0, rows, source)

    def move_rows(self, stored: Tensor, targets: Tensor, sources: Tensor) -> None:
        """stored[targets] = stored[sources], in place."""
        self.copy_rows(stored, targets, stored.index_select(0, sources))

    def select(self, local_rank: int) -> None:  # noqa: B027
        """Take the card that this process will use."""

    def end_step(self) -> None:  # noqa: B027
        """Launch the work queued so far, without waiting for it."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all work to finish."""

    def compilations(self) -> int:
        """How often the device's compiler has run, where it also runs outside `capture`."""
        return 0

    def host_fallbacks(self) -> dict[str, int]:
        """The operators that the device has left to the host so far, and how often."""
        return {}
