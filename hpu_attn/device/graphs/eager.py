"""Runs programs in their exact shapes, on a device that compiles nothing."""

import time
from collections.abc import Sequence
from typing import Any, cast

from hpu_attn.device.base import Device
from hpu_attn.device.graph_backend import Program
from hpu_attn.device.graphs.graph_set import Graph, PartRun
from hpu_attn.device.graphs.parts import PartProgram, at_cuts
from hpu_attn.device.uploads import uploaded


class Eager:
    """Stands in for a `GraphSet` where steps are not padded to buckets."""

    late_compilations = 0

    def __init__(self, device: Device) -> None:
        self._device = device
        self.program_seconds = 0.0

    def run(self, graph: Graph, inputs: Any, parts: Sequence[PartRun] = ()) -> None:
        program = self._program(graph, inputs)
        by_cut = [cast(PartProgram, self._program(*part)).by_cut() for part in parts]
        started = time.perf_counter()
        with at_cuts(by_cut):
            program()
        self.program_seconds += time.perf_counter() - started

    def _program(self, graph: Graph, inputs: Any) -> Program:
        return graph.program_on(uploaded(inputs, self._device.torch_device), self._device)
