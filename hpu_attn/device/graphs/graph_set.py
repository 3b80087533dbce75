"""The graphs of one model: one way to run a program, for warm-up, capture and serving."""

import logging
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tqdm import tqdm

from hpu_attn.config.errors import CompilationError, InputError
from hpu_attn.config.settings import Settings
from hpu_attn.device.base import Device
from hpu_attn.device.graph_backend import Program
from hpu_attn.device.graphs.budget import GraphBudget
from hpu_attn.device.graphs.parts import PartProgram, PartWork, ProgramsByCut, at_cuts
from hpu_attn.device.graphs.static_inputs import StaticInputs

logger = logging.getLogger(__name__)

# The graph of a prompt of up to so many tokens is small enough to be captured just to measure it.
_SHORT_PROMPT = 256


class Graph(NamedTuple):
    """Device work of one fixed shape, steered by named tensors."""

    key: Hashable  # its str() names the shape in logs
    program: Callable[[Any], None] | PartWork  # The second runs at the cuts of another graph.
    # Inputs on which the program may run any number of times, as it does for a capture. That can
    # happen at any step, so it must change nothing that the next run does not set right.
    idle_inputs: Callable[[], Any]
    inputs_key: Hashable = None  # Graphs that give the same one share their inputs' buffers.
    is_prompt: bool = False  # Then it gets only the memory that the other graphs leave.
    may_capture: bool = True
    tokens: int = 0  # of a forward pass
    has_cuts: bool = False

    def program_on(self, inputs: Any, device: Device) -> Program:
        """Give the program that reads these tensors."""
        if isinstance(self.program, PartWork):
            return PartProgram(self.program, inputs, device)
        return partial(self.program, inputs)

    def capture(self, program: Program, device: Device) -> Program:
        """Record what `program_on` has given, and return what replays it."""
        if isinstance(program, PartProgram):
            return program.captured()
        if self.has_cuts:
            return device.graphs.capture_with_cuts(program)
        return device.graphs.capture(program)


class PartRun(NamedTuple):
    """One part of a step, which runs at the cuts of its forward pass."""

    graph: Graph
    inputs: Any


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


@dataclass
class _Ready:
    """A shape that has been compiled."""

    inputs: StaticInputs
    program: Program
    replay: Program | None = None  # while it has a graph
    size: int | None = None  # the bytes of its graph, once a capture has measured them


class GraphSet:
    """A program without a graph runs eagerly on the same static buffers.

    `agree` gives the largest of all ranks' numbers. Ranks must capture the same graphs, or their
    collectives would fall out of step. They talk only of the budget and of each capture's size.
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
        self._device = device
        self._settings = settings
        self._captures = capture
        self._agree = agree
        self._ready: dict[Hashable, _Ready] = {}
        self._budget = GraphBudget()
        self._shared_inputs: dict[Hashable, StaticInputs] = {}
        self._compiled_before = device.graphs.compilations()
        self._bytes_per_token = math.inf  # the least that any forward pass's graph has taken
        self._has_reported_shortage = False
        self.late_compilations = 0
        self.program_seconds = 0.0

    def warm_up(
        self, graphs: Sequence[Graph], budget: int, progress: bool = True, kind: str = "shapes"
    ) -> WarmUpSummary:
        """Compile and capture `graphs` in order. Put the prompts last.

        All graphs of this set together keep within `budget` bytes, now and while serving. Under
        torch.compile all are captured, since leaving one out would save nothing.
        """
        device = self._device
        skip = self._settings.skip_warmup
        started = time.perf_counter()
        if device.graphs.holds_memory:
            self._budget.limit = -self._agree(-budget)  # the least of all ranks'
        graphs = [graph for graph in graphs if not skip and graph.key not in self._ready]
        with device.graphs.compiling_only():
            for graph in tqdm(graphs, "Warming up", unit="shape", disable=skip or not progress):
                self._prepare(graph)
        self._compiled_before = device.graphs.compilations()

        sizes = [self._ready[x.key].size or 0 for x in graphs if self._ready[x.key].replay]
        summary = WarmUpSummary(len(graphs), len(sizes), time.perf_counter() - started, sum(sizes))
        logger.info(
            "%s", f"Warm-up of {kind} is off (VLLM_SKIP_WARMUP)." if skip else summary.of(kind)
        )
        if left_out := sum(map(self._wants_graph, graphs)):
            logger.warning(
                "%d shapes run without a graph, since the budget of %.0f MiB is spent. "
                "Raise VLLM_GRAPH_RESERVED_MEM to capture them.",
                left_out,
                budget / 2**20,
            )
        elif summary.graph_bytes and self._budget.used > budget:
            logger.warning(
                "The graphs take %.0f MiB, where %.0f MiB were kept for them. Raise "
                "VLLM_GRAPH_RESERVED_MEM, or serving may run out of memory.",
                self._budget.used / 2**20,
                budget / 2**20,
            )
        return summary

    def run(self, graph: Graph, inputs: Any, parts: Sequence[PartRun] = ()) -> None:
        """Run the graph, and `parts` at each of its cuts."""
        # All captures come first, since they run on idle inputs and may displace a graph.
        self._make_ready(graph)
        for part_graph in {part.graph.key: part.graph for part in parts}.values():
            self._make_ready(part_graph)
        # Lazy mode compiles what is queued together, so each load directly precedes its own work.
        loaded_parts = [self._load_part(part) for part in parts]
        ready = self._ready[graph.key]
        ready.inputs.load(inputs)
        program = ready.replay or ready.program
        started = time.perf_counter()
        if parts:
            with at_cuts(loaded_parts):
                program()
        else:
            program()
        self.program_seconds += time.perf_counter() - started
        self._device.runtime.launch()
        self._check_for_compilation(graph.key)

    def _make_ready(self, graph: Graph) -> None:
        self._budget.note_run(graph.key)
        if graph.key not in self._ready:
            self._count_late(graph.key, 1)
            self._prepare(graph)
            self._compiled_before = self._device.graphs.compilations()
        elif self._wants_graph(graph):
            self._report_shortage(graph)
            self._capture_if_it_fits(graph)

    def _load_part(self, part: PartRun) -> ProgramsByCut:
        ready = self._ready[part.graph.key]
        ready.inputs.load(part.inputs)
        program = ready.replay or ready.program
        assert isinstance(program, PartProgram)
        return program.by_cut()

    def _wants_graph(self, graph: Graph) -> bool:
        return self._captures and graph.may_capture and self._ready[graph.key].replay is None

    def _prepare(self, graph: Graph) -> None:
        idle = graph.idle_inputs()
        sharing = graph.inputs_key or graph.key
        if sharing not in self._shared_inputs:
            self._shared_inputs[sharing] = StaticInputs(idle, self._device.torch_device)
        inputs = self._shared_inputs[sharing]
        ready = _Ready(inputs, graph.program_on(inputs.tensors, self._device))
        self._ready[graph.key] = ready
        # A shape that may have to run without its graph is compiled that way too. This also grows
        # the runtime's workspace, which would otherwise count as the graph's memory.
        if self._device.graphs.holds_memory or not self._wants_graph(graph):
            inputs.load(idle)  # A card compiles these copies too.
            ready.program()
            self._device.runtime.synchronize()
        if self._wants_graph(graph):
            self._capture_if_it_fits(graph)

    def _capture_if_it_fits(self, graph: Graph) -> None:
        """Only a capture tells a graph's size, so the first one may have to be given up again."""
        ready = self._ready[graph.key]
        device = self._device
        if not self._make_room(graph):
            return
        ready.inputs.load(graph.idle_inputs())
        device.runtime.synchronize()
        before = device.memory.in_use()
        replay = graph.capture(ready.program, device)
        replay()  # Some back ends compile on the first call.
        device.runtime.synchronize()
        ready.size = self._agree(max(0, device.memory.in_use() - before))
        if graph.tokens:
            self._bytes_per_token = min(self._bytes_per_token, ready.size / graph.tokens)
        if self._make_room(graph):
            ready.replay = replay
            self._budget.add(graph.key, ready.size, graph.is_prompt)

    def _make_room(self, graph: Graph) -> bool:
        displaced = self._budget.to_displace(graph.key, self._expected_size(graph), graph.is_prompt)
        if displaced:
            self._device.runtime.synchronize()  # They may still be running.
        for key in displaced or ():
            self._ready[key].replay = None  # Its memory goes with this last reference.
            self._budget.remove(key)
        return displaced is not None

    def _expected_size(self, graph: Graph) -> float:
        """On several cards a long prompt's graph takes gigabytes, which a trial may not find."""
        size = self._ready[graph.key].size
        if size is not None:
            return size
        is_long_prompt = graph.is_prompt and graph.tokens > _SHORT_PROMPT
        if is_long_prompt and self._device.graphs.keeps_activations:
            return graph.tokens * self._bytes_per_token
        return 1

    def _report_shortage(self, graph: Graph) -> None:
        if not graph.is_prompt and not self._has_reported_shortage:
            self._has_reported_shortage = True
            logger.warning(
                "The graphs' budget of %.0f MiB had no room for the %s. The least recently used "
                "graphs give way from now on. Raise VLLM_GRAPH_RESERVED_MEM to keep them all.",
                self._budget.limit / 2**20,
                graph.key,
            )

    def _check_for_compilation(self, during: object) -> None:
        """Account for anything that the device has compiled since the last check."""
        now = self._device.graphs.compilations()
        count = now - self._compiled_before
        self._compiled_before = now
        if count:
            self._count_late(during, count)

    def _count_late(self, shape: object, count: int) -> None:
        self.late_compilations += count
        if self._settings.full_warmup:
            raise CompilationError(f"Not warmed up, and VLLM_FULL_WARMUP is true: {shape}.")
        logger.warning("Compiling after warm-up (%d so far): %s.", self.late_compilations, shape)
