"""Runs programs in their exact shapes, on a device that compiles nothing."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from hpu_attn.device.graphs.graph_set import Graph, PartRun
from hpu_attn.device.uploads import uploaded


class Eager:
    """Stands in for a `GraphSet` where steps are not padded to buckets."""

    late_compilations = 0

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.program_seconds = 0.0

    def run(self, graph: Graph, inputs: Any, parts: Sequence[PartRun] = ()) -> None:
        assert callable(graph.program)
        assert not parts, "Only a pass that is padded to a bucket is cut."
        tensors = uploaded(inputs, self._device)
        started = time.perf_counter()
        graph.program(tensors)
        self.program_seconds += time.perf_counter() - started
