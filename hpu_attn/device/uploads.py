"""Takes a plan's arrays to the device."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

_NUMBERS = (np.ndarray, torch.Tensor)


def uploaded(tree: Any, device: torch.device) -> Any:
    """The same tuples and dicts, with a tensor on the device for each array or tensor."""
    return tree_map_only(_NUMBERS, lambda numbers: torch.as_tensor(numbers).to(device), tree)
