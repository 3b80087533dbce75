"""A stand-in for the card that a profile describes: the meta device, with memory of a given size.

An engine starts and steps on it as on the card, but its tensors have no numbers.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hpu_attn.config.profiles import Profile
from hpu_attn.cost.meter import Meter
from hpu_attn.device.cuts import Arguments, CutLayer, PartReplay
from hpu_attn.device.graph_backend import GraphBackend, Program
from hpu_attn.device.memory import Memory, MemoryState
from hpu_attn.device.meta import MetaDevice
from hpu_attn.device.registry import device_for
from hpu_attn.device.runtime import Runtime

# The runtime keeps some memory: the log in vllm-gaudi's manual has 94.62 GiB for a Gaudi 2's 96.
_KEPT_BY_RUNTIME = 1.38


def is_host(profile: Profile) -> bool:
    """Whether it describes a CPU, which has no memory apart from the host's."""
    return profile.memory_gb is None


def memory_of(profile: Profile) -> int:
    """The bytes that a process finds free. A card's GB are GiB."""
    if profile.memory_gb is None:
        return device_for("cpu").memory.state().free
    return int(max(0, profile.memory_gb - _KEPT_BY_RUNTIME) * 2**30)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Memory that several of them share counts once."""
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


class Card(MetaDevice):
    memory: "_Memory"
    graphs: "_Graphs"

    def __init__(self, profile: Profile, memory: int, experts: int) -> None:
        super().__init__(torch.device("meta"))
        self.meter = Meter(experts, strict=False)
        self.runtime = _Runtime(profile)
        memory_class = _HostMemory if is_host(profile) else _Memory
        self.memory = memory_class(memory, self.meter)
        self.graphs = _Graphs(by_default=not is_host(profile))
        self.graphs.lends_memory = not (is_host(profile) or self.runtime.lazy)

    def load(self, weights: Sequence[Tensor]) -> None:
        self.memory.weights = bytes_of(weights)
        self.meter.name("weights", weights)


class _Runtime(Runtime):
    def __init__(self, profile: Profile) -> None:
        self._profile_name = profile.name
        self.lazy = not is_host(profile) and os.environ.get("PT_HPU_LAZY_MODE") == "1"

    def profile_name(self) -> str:
        return self._profile_name

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        return lambda: [torch.zeros_like(tensor, device="cpu").numpy() for tensor in tensors]


class _Memory(Memory):
    def __init__(self, total: int, meter: Meter) -> None:
        self.total = total
        self.weights = 0
        self.largest_step = 0
        self._meter = meter

    def state(self) -> MemoryState:
        return MemoryState(max(0, self.total - self.weights), self.total)

    def peak(self, program: Program) -> int:
        self.largest_step = self._meter.measure(program).peak_bytes
        return self.largest_step

    def usable(
        self, largest_step: Program, utilization: float, least: int, stand_ins: int = 0
    ) -> int:
        usable = super().usable(largest_step, utilization, least, stand_ins)
        self.largest_step -= stand_ins
        return usable


class _HostMemory(_Memory):
    def usable(
        self, largest_step: Program, utilization: float, least: int, stand_ins: int = 0
    ) -> int:
        as_on_host = device_for("cpu").memory.usable(largest_step, utilization, least)
        return min(as_on_host, int(self.state().free * utilization))  # The weights come first.


class _Graphs(GraphBackend):
    """Counts the graphs that are captured, but for parts, and runs none while it only compiles."""

    holds_memory = False

    def __init__(self, by_default: bool) -> None:
        self.by_default = by_default
        self.warmed = 0
        self._runs = True
        if by_default:  # A model is adapted to this mode, which is a Gaudi's default.
            self.compile_regions = lambda modules: None

    def capture(self, program: Program) -> Program:
        if not self._runs:
            self.warmed += 1
        return lambda: program() if self._runs else None

    def capture_part(self, layer: CutLayer, example: Arguments) -> PartReplay:
        return lambda arguments: layer.run_part(arguments.record) if self._runs else None

    @contextmanager
    def compiling_only(self) -> Iterator[None]:
        self._runs = False
        try:
            yield
        finally:
            self._runs = True
