"""An Intel Gaudi."""

import torch
from torch import Tensor

from hpu_attn.device.base import Device
from hpu_attn.device.graph_backend import Program
from hpu_attn.device.hpu_graphs import CompiledGraphs, LazyGraphs, move_rows
from hpu_attn.device.hpu_runtime import HpuRuntime
from hpu_attn.device.memory import Memory, MemoryState
from hpu_attn.device.operators import Operators


class HpuDevice(Device):
    def __init__(self, where: torch.device) -> None:
        runtime = HpuRuntime()
        graphs = LazyGraphs(runtime) if runtime.lazy else CompiledGraphs(runtime)
        super().__init__(where, runtime, _Memory(runtime), graphs, _Operators())


class _Memory(Memory):
    def __init__(self, runtime: HpuRuntime) -> None:
        self._runtime = runtime
        self._hpu = runtime.hpu

    def state(self) -> MemoryState:
        return MemoryState(*self._hpu.mem_get_info())

    def peak(self, program: Program) -> int:
        self._runtime.synchronize()
        self._hpu.reset_peak_memory_stats()
        before = self._hpu.memory_allocated()
        program()
        self._runtime.synchronize()
        return max(0, self._hpu.max_memory_allocated() - before)


class _Operators(Operators):
    hpu = torch.ops.hpu

    def float32_product(self, left: Tensor, right: Tensor) -> Tensor:
        # The matrix engine writes the dtype of `out`. torch.compile may rewrite that as a bfloat16
        # product and a cast, so `keeps_float32` tries it at start-up.
        result = left.new_empty((*left.shape[:-1], right.shape[-1]), dtype=torch.float32)
        return torch.matmul(left, right, out=result)

    def move_rows(self, stored: Tensor, targets: Tensor, sources: Tensor) -> None:
        move_rows(stored, targets, sources)
