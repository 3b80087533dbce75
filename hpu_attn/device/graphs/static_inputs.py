"""A graph's inputs, in buffers that keep their addresses."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_NUMBERS = (np.ndarray, Tensor)


class StaticInputs:
    """Holds a tensor for each array or tensor in `example`, which may nest tuples and dicts."""

    def __init__(self, example: Any, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.tensors = tree_map_only(
                _NUMBERS, lambda x: _as_tensor(x).to(device, copy=True), example
            )
        self._buffers = _numbers_in(self.tensors)
        self._loaded: Any = None

    def load(self, inputs: Any) -> None:
        """Copy in inputs of the example's form, unless they are the very ones loaded last."""
        if inputs is self._loaded:
            return
        self._loaded = None
        for buffer, source in zip(self._buffers, _numbers_in(inputs), strict=True):
            if buffer.numel():
                # Each step has arrays of its own, so none is refilled while its copy is in flight.
                buffer.copy_(_as_tensor(source), non_blocking=True)
        self._loaded = inputs


def _numbers_in(tree: Any) -> list[Any]:
    """torch's tree_leaves would take as long as the copies do."""
    if isinstance(tree, (tuple, list, dict)):
        branches = tree.values() if isinstance(tree, dict) else tree
        return [leaf for branch in branches for leaf in _numbers_in(branch)]
    return [tree] if isinstance(tree, _NUMBERS) else []


def _as_tensor(numbers: np.ndarray | Tensor) -> Tensor:
    return torch.from_numpy(numbers) if isinstance(numbers, np.ndarray) else numbers
