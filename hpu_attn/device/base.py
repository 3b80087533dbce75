"""The seam between the tensor program and the hardware."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hpu_attn.device.graph_backend import GraphBackend
from hpu_attn.device.memory import Memory
from hpu_attn.device.operators import Operators
from hpu_attn.device.runtime import Runtime


@dataclass(eq=False)
class Device:
    """Each kind of device supplies one part for each concern."""

    torch_device: torch.device
    runtime: Runtime
    memory: Memory
    graphs: GraphBackend
    ops: Operators

    def cache_zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Allocate a tensor of a KV cache."""
        return torch.zeros(shape, dtype=dtype, device=self.torch_device)
