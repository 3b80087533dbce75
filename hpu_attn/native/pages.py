"""Memory on the host that a decode streams through."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor


def zeros_on_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Ask Linux for pages of 2 MiB. With those of 4 KiB a read stalls at the start of each."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if hasattr(mmap, "MADV_HUGEPAGE") and type(tensor) is Tensor:
        before = tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() - before)
        length = ctypes.c_size_t(before + tensor.nbytes)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor.zero_()
