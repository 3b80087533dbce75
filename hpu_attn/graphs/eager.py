"""Runs programs in their exact shapes, on a device that compiles nothing."""

import time
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from hpu_attn.graphs.graph_set import Graph


class Eager:
    """Stands in for a `GraphSet` where steps are not padded to buckets."""

    late_compilations = 0

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.program_seconds = 0.0

    def run(self, graph: Graph, inputs: Any) -> None:
        tensors = tree_map_only(np.ndarray, lambda x: torch.from_numpy(x).to(self._device), inputs)
        started = time.perf_counter()
        graph.program(tensors)
        self.program_seconds += time.perf_counter() - started
