"""Takes a plan's arrays to the device."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only


def uploaded(tree: Any, device: torch.device) -> Any:
    """The same tuples and dicts, with a tensor for each array."""
    return tree_map_only(np.ndarray, lambda x: torch.from_numpy(x).to(device), tree)
