"""The host's processor."""

import ctypes
import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from hpu_attn.device.base import Device
from hpu_attn.device.graph_backend import GraphBackend, Program
from hpu_attn.device.memory import Memory, MemoryState
from hpu_attn.device.operators import Operators
from hpu_attn.device.runtime import Runtime
from hpu_attn.native.pages import zeros_on_huge_pages

# oneDNN builds a kernel of about half a MiB for each shape of a product, so for each number of
# tokens. It and torch's wrapper each keep 1,024, though a step needs only those of one layer.
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_KEPT_KERNELS = 32


class CpuDevice(Device):
    def __init__(self, where: torch.device) -> None:
        super().__init__(where, _Runtime(), _Memory(), GraphBackend(), _Operators())

    def cache_zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return zeros_on_huge_pages(shape, dtype)


class _Runtime(Runtime):
    def select(self, local_rank: int) -> None:
        """The caches read their sizes once, at the process's first product by oneDNN."""
        for name in _KERNEL_CACHES:
            os.environ.setdefault(name, str(_KEPT_KERNELS))


class _Memory(Memory):
    def state(self) -> MemoryState:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return MemoryState(_kilobytes("/proc/meminfo", "MemAvailable") or total // 2, total)

    def in_use(self) -> int:
        return _kilobytes("/proc/self/status", "VmRSS")

    def peak(self, program: Program) -> int:
        """Resident memory, so that the fused kernel's own counts too. It needs Linux and glibc."""
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is reused would not show.
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
        before = self.in_use()
        program()
        return max(0, _kilobytes("/proc/self/status", "VmHWM") - before)

    def usable(
        self, largest_step: Program, utilization: float, least: int, stand_ins: int = 0
    ) -> int:
        # The host's memory is shared with everything else, so take a modest amount. That needs no
        # profiling run, which would take a CPU many seconds.
        return min(max(2**30, 2 * least), int(self.state().free * utilization))


class _Operators(Operators):
    def copy_rows(self, target: Tensor, rows: Tensor, source: Tensor) -> None:
        target.index_put_((rows,), source)  # index_copy_ has no FP8 on the CPU.


def _kilobytes(file: str, key: str) -> int:
    """A figure of Linux's /proc in bytes, or 0 on a system without it."""
    path = Path(file)
    found = path.exists() and re.search(rf"^{key}:\s+(\d+) kB", path.read_text(), re.MULTILINE)
    return int(found[1]) * 1024 if found else 0
