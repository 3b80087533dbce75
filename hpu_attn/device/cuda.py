"""An NVIDIA GPU: not a serving target, but a real accelerator to check the portable program on."""

from functools import cached_property

import torch

from hpu_attn.device.base import Device, Memory
from hpu_attn.device.graphs import Program, capture_on_cuda


class CudaDevice(Device):
    dist_backend = "nccl"
    graph_backend = "CUDAGraph"

    def profile_name(self) -> str:
        return "gaudi3"  # It stands in for a Gaudi, and has no profile of its own.

    @cached_property
    def _pool(self) -> tuple[int, int]:
        return torch.cuda.graph_pool_handle()

    def capture(self, program: Program) -> Program:
        return capture_on_cuda(program, self._pool)

    def memory(self) -> Memory:
        return Memory(*torch.cuda.mem_get_info(self.torch_device))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)
