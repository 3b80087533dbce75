"""The seam between the tensor program and the hardware."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hpu_attn.device.graphs import Program

# Takes query [heads, tokens, size], key and value [kv_heads, slots, size], a boolean mask
# [tokens, slots] of what is visible, and the scale.
MaskedAttention = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]
Linear = Callable[[Tensor, Tensor | None], Tensor]  # takes the input and the bias


class Memory(NamedTuple):
    free: int
    total: int


class Device(ABC):
    dist_backend: str
    graph_backend = "make_fx"  # what `capture` uses, for reports
    graphs_by_default = False
    # The portable kernel works through K and V in tiles of about this many elements.
    tile_elements = 2**29
    # The device's own attention over dense tensors, for prompts that need only a mask.
    masked_attention: MaskedAttention | None = None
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
        peak = self.peak_memory(largest_step)
        return max(0, int((self.memory().free - peak) * utilization))

    def product(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        """[n, g, i, k] @ [n, g, k, j], summed and returned in float32.

        `right` is a strided view of K or V. The factors may be rounded to `dtype`, the query's.
        """
        return left.float() @ right.float()

    def weigh(self, weights: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
        """As `product`, but the result may be rounded to `dtype` too, as the output will be."""
        return self.product(weights, values, dtype)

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
