"""The graphs of one model: one way to run a program, for warm-up, capture and serving."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tqdm import tqdm

from hpu_attn.device.base import Device
from hpu_attn.device.graphs import Program
from hpu_attn.errors import CompilationError, InputError
from hpu_attn.graphs.static_inputs import StaticInputs
from hpu_attn.settings import Settings

logger = logging.getLogger(__name__)


class Graph(NamedTuple):
    """Device work of one fixed shape, steered by named tensors."""

    key: Hashable  # its str() names the shape in logs
    program: Callable[[Any], None]
    # Inputs with which the program changes nothing. A capture runs on these, since it may run the
    # program any number of times.
    idle_inputs: Callable[[], Any]
    inputs_key: Hashable = None  # Graphs that give the same one share their inputs' buffers.


@dataclass(frozen=True)
class WarmUpSummary:
    warmed: int
    captured: int
    seconds: float
    graph_bytes: int

    def __str__(self) -> str:
        return self.of("shapes")

    def of(self, kind: str) -> str:
        return (
            f"Warmed {self.warmed} {kind} in {self.seconds:.1f} s; {self.captured} are held as "
            f"graphs, in {self.graph_bytes / 2**20:.0f} MiB."
        )


class GraphSet:
    """With `capture` off, programs run eagerly on the same static buffers.

    `agree` gives the largest of all ranks' numbers. Ranks must capture the same graphs, or their
    collectives would fall out of step.
    """

    def __init__(
        self,
        device: Device,
        settings: Settings,
        capture: bool,
        agree: Callable[[int], int] = lambda number: number,
    ) -> None:
        if settings.skip_warmup and settings.full_warmup:
            raise InputError("VLLM_SKIP_WARMUP and VLLM_FULL_WARMUP are both true. Unset one.")
        self._device, self._settings, self._capture, self._agree = device, settings, capture, agree
        self._ready: dict[Hashable, tuple[StaticInputs, Program]] = {}
        self._shared_inputs: dict[Hashable, StaticInputs] = {}
        self._compiled_before = device.graphs.compilations()
        self.late_compilations, self.program_seconds = 0, 0.0

    def warm_up(
        self, graphs: Sequence[Graph], budget: int, progress: bool = True, kind: str = "shapes"
    ) -> WarmUpSummary:
        """Compile `graphs` in order, and capture them until they take `budget` bytes.

        Put the largest first: the others then reuse its memory. Under torch.compile all are
        captured, since leaving one out would save nothing.
        """
        device, skip = self._device, self._settings.skip_warmup
        started, before = time.perf_counter(), device.memory.in_use()
        graphs = [graph for graph in graphs if not skip and graph.key not in self._ready]
        captured = used = 0
        with device.graphs.compiling_only():
            for graph in tqdm(graphs, "Warming up", unit="shape", disable=skip or not progress):
                spent = device.graphs.holds_memory and used >= budget
                capture = self._capture and not self._agree(int(spent))
                self._prepare(graph, capture)
                if capture:
                    captured, used = captured + 1, max(0, device.memory.in_use() - before)
        self._compiled_before = device.graphs.compilations()
        summary = WarmUpSummary(len(graphs), captured, time.perf_counter() - started, used)
        logger.info(
            "%s", f"Warm-up of {kind} is off (VLLM_SKIP_WARMUP)." if skip else summary.of(kind)
        )
        if self._capture and captured < len(graphs):
            self._capture = False
            logger.warning(
                "%d shapes run without a graph, since the budget of %.0f MiB is spent. "
                "Raise VLLM_GRAPH_RESERVED_MEM to capture them.",
                len(graphs) - captured,
                budget / 2**20,
            )
        elif used > budget:
            logger.warning(
                "The graphs take %.0f MiB, where %.0f MiB were kept for them. Raise "
                "VLLM_GRAPH_RESERVED_MEM, or serving may run out of memory.",
                used / 2**20,
                budget / 2**20,
            )
        return summary

    def run(self, graph: Graph, inputs: Any) -> None:
        if graph.key not in self._ready:
            self._count_late(graph.key, 1)
            self._prepare(graph, self._capture)
            self._compiled_before = self._device.graphs.compilations()
        static, replay = self._ready[graph.key]
        static.load(inputs)
        started = time.perf_counter()
        replay()
        self.program_seconds += time.perf_counter() - started
        self._device.runtime.launch()
        self._check_for_compilation(graph.key)

    def _check_for_compilation(self, during: object) -> None:
        """Account for anything that the device has compiled since the last check."""
        now = self._device.graphs.compilations()
        count, self._compiled_before = now - self._compiled_before, now
        if count:
            self._count_late(during, count)

    def _prepare(self, graph: Graph, capture: bool) -> None:
        idle, sharing = graph.idle_inputs(), graph.inputs_key or graph.key
        if sharing not in self._shared_inputs:
            self._shared_inputs[sharing] = StaticInputs(idle, self._device.torch_device)
        static = self._shared_inputs[sharing]
        static.load(idle)  # A card compiles these copies too.
        program: Program = partial(graph.program, static.tensors)
        replay = self._device.graphs.capture(program) if capture else program
        replay()  # Some back ends compile on the first call.
        self._device.runtime.launch()
        self._device.runtime.synchronize()
        self._ready[graph.key] = static, replay

    def _count_late(self, shape: object, count: int) -> None:
        self.late_compilations += count
        if self._settings.full_warmup:
            raise CompilationError(f"Not warmed up, and VLLM_FULL_WARMUP is true: {shape}.")
        logger.warning("Compiling after warm-up (%d so far): %s.", self.late_compilations, shape)
