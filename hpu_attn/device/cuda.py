"""An NVIDIA GPU: not a serving target, but a real accelerator to check the portable program on."""

from functools import cached_property

import torch

from hpu_attn.device.base import Device
from hpu_attn.device.graph_backend import GraphBackend, Program
from hpu_attn.device.memory import Memory, MemoryState
from hpu_attn.device.operators import Operators
from hpu_attn.device.runtime import Runtime


class CudaDevice(Device):
    def __init__(self, where: torch.device) -> None:
        super().__init__(where, _Runtime(where), _Memory(where), _CudaGraphs(), Operators())


class _Runtime(Runtime):
    dist_backend = "nccl"

    def __init__(self, where: torch.device) -> None:
        self._where = where

    def profile_name(self) -> str:
        return "gaudi3"  # It stands in for a Gaudi, and has no profile of its own.

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._where)


class _Memory(Memory):
    def __init__(self, where: torch.device) -> None:
        self._where = where

    def state(self) -> MemoryState:
        return MemoryState(*torch.cuda.mem_get_info(self._where))


class _CudaGraphs(GraphBackend):
    name = "CUDAGraph"

    @cached_property
    def _pool(self) -> tuple[int, int]:
        return torch.cuda.graph_pool_handle()

    def capture(self, program: Program) -> Program:
        # Libraries set up their workspaces on first use, which a capture does not allow.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            program()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):  # type: ignore[arg-type]
            program()
        return graph.replay
