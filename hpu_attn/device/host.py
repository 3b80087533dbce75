"""Work that a card gets wrong, and that is therefore done on the host."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

Tables = TypeVar("Tables", bound=Tensor | nn.Module)


def built_on_host(build: Callable[[], Tables], device: torch.device) -> Tables:
    """Call `build` with the CPU as the default device, and move its result to `device`.

    It is for tables of sines and cosines. A Gaudi 2's are wrong for angles above about 150,000, and
    asking it for float64 does not help, since it computes that as float32.
    """
    with torch.device("cpu"):
        tables = build()
    return tables.to(device)  # type: ignore[return-value]
