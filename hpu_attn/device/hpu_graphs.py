"""A Gaudi's graphs: by torch.compile, its default, or by HPUGraph in lazy mode."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import lookup_backend

from hpu_attn.config.errors import InputError
from hpu_attn.device.cuts import Arguments, CutLayer, PartReplay, Program
from hpu_attn.device.graph_backend import GraphBackend
from hpu_attn.device.hpu_lazy_pieces import (
    PiecewiseCapture,
    ResultWatch,
    begin_capture,
    finish_capture,
)
from hpu_attn.device.hpu_pieces import compile_in_pieces
from hpu_attn.device.hpu_runtime import HpuRuntime

# A region has a graph for each bucket and each kind of layer. Torch's own limit is 8.
_RECOMPILE_LIMIT = 8192


@torch.compiler.allow_in_graph
def move_rows(stored: Tensor, targets: Tensor, sources: Tensor) -> None:
    """A graph that holds this runs operator by operator.

    hpu_backend writes rows in place only into a tensor that the graph has not read before. It
    would copy the whole cache to move one block.
    """
    stored.index_copy_(0, targets, stored.index_select(0, sources))


class _HpuGraphs(GraphBackend):
    by_default = True

    def __init__(self, runtime: HpuRuntime) -> None:
        self._runtime = runtime

    @contextmanager
    def compiling_only(self) -> Iterator[None]:
        flags = import_module("habana_frameworks.torch.internal.bridge_config")
        self._runtime.synchronize()  # Work that is still queued has to run.
        # The runtime's own context manager would leave the mode on after an error.
        before = flags.get_pt_compile_only_mode()
        flags.set_pt_compile_only_mode(True)
        try:
            yield
            self._runtime.synchronize()
        finally:
            flags.set_pt_compile_only_mode(before)

    def compilations(self) -> int:
        """The recipes that were built. Outside lazy mode most single operators do not count."""
        return int(self._runtime.metric("graph_compilation")["TotalNumber"])


class LazyGraphs(_HpuGraphs):
    """They are made as vllm-gaudi's are: on the default stream, and without the tensor cache.

    A graph then frees its results, except for each `empty` that it writes and each tensor of a
    collective. So a program must keep nothing that it computes, and write its buffers whole.
    """

    name = "HPUGraph"
    keeps_activations = True

    def __init__(self, runtime: HpuRuntime) -> None:
        super().__init__(runtime)
        self._watch: ResultWatch | None = None  # while a program with cuts is being captured
        self._layer_was_cut = False

    def capture(self, program: Program) -> Program:
        replay = self._runtime.hpu.wrap_in_hpu_graph_func(program, disable_tensor_cache=True)
        with _no_garbage_collection():
            replay()  # The first call captures.
        return replay

    def capture_with_cuts(self, program: Program) -> Program:
        try:
            self._watch = ResultWatch()
            with self._watch:
                program()
            self._watch = PiecewiseCapture(self._watch, self._runtime.hpu.HPUGraph)
            with _no_garbage_collection():
                return self._watch.capture(program)
        finally:
            self._watch = None

    def capture_part(self, layer: CutLayer, example: Arguments) -> PartReplay:
        # The runtime's wrapper would copy, at every call, each argument that the graph ignores.
        with _no_garbage_collection():
            graph = begin_capture(self._runtime.hpu.HPUGraph(), example.tensors)
            try:
                layer.run_part(example.record)
            finally:
                graph.capture_end()
        finish_capture(graph, example.tensors)
        return lambda arguments: graph.replayV3(arguments.tensors)

    def at_cut(self, programs: Sequence[Program]) -> None:
        self._layer_was_cut = True
        if self._watch:
            self._watch.at_cut(programs)
        if not isinstance(self._watch, PiecewiseCapture):
            self._runtime.launch()
            super().at_cut(programs)

    def write_rows(self, buffer: Tensor, rows: Tensor) -> None:
        # A write through a view makes a new version of the buffer, which the graph would free.
        buffer.index_copy_(0, torch.arange(len(rows), device=rows.device), rows.to(buffer.dtype))

    def launch_after(self, modules: Iterable[nn.Module]) -> None:
        # Like layers then share one recipe, and the card starts while the host queues the rest.
        for module in modules:
            module.register_forward_pre_hook(self._before_layer)
            module.register_forward_hook(self._after_layer)

    def _before_layer(self, *_: object) -> None:
        self._layer_was_cut = False

    def _after_layer(self, *_: object) -> None:
        if not self._layer_was_cut:  # Its second half is then launched at the next layer's cut.
            self._runtime.launch()


class CompiledGraphs(_HpuGraphs):
    name = "torch.compile"
    holds_memory = False  # A recipe takes its memory whether or not we keep a graph for it.
    lends_memory = True

    def __init__(self, runtime: HpuRuntime) -> None:
        super().__init__(runtime)
        self.compile_regions = self._compile_regions
        self._traces = 0  # They count as compilations: a recipe from the disk does not save one.
        self._has_regions = self._entered_region = False
        self._part_functions: dict[type, Callable[..., None]] = {}  # by the class of the layer
        self._alone: dict[Callable[..., Any], Callable[..., Any]] = {}

    def compilations(self) -> int:
        return self._traces + super().compilations()

    def _compile_regions(self, modules: Iterable[nn.Module]) -> None:
        by_class: dict[type, Callable[..., Any]] = {}
        for module in modules:
            kind = type(module)
            if kind not in by_class:
                by_class[kind] = self._compile(kind.forward)
            module.forward = partial(self._run_region, by_class[kind], module)
        self._has_regions = True

    def capture(self, program: Program) -> Program:
        if self._has_regions:
            self._entered_region = False
            program()
            if self._entered_region:  # Its graphs are those of its regions.
                return program
        # Always in one mode, since a caller in another would cause a recompilation.
        replay = torch.inference_mode()(self._compile(program))
        replay()
        return replay

    def capture_part(self, layer: CutLayer, example: Arguments) -> PartReplay:
        """The layer is an argument, and so is its cache. So like layers share one graph."""
        kind = type(layer)
        if kind not in self._part_functions:
            self._part_functions[kind] = torch.inference_mode()(self._compile(kind.run_part))
        compiled = self._part_functions[kind]
        return lambda arguments: compiled(layer, arguments.record)

    def outside_graphs(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in self._alone:
            self._alone[function] = torch.inference_mode()(self._compile(function))
        return self._alone[function]

    def _run_region(self, compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._entered_region = True
        return compiled(*args, **kwargs)

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        config = torch._dynamo.config
        entry = _with_own_code(function)
        for limit in ("recompile_limit", "accumulated_recompile_limit"):
            setattr(config, limit, max(getattr(config, limit), _RECOMPILE_LIMIT))
        # With fullgraph, code that cannot be traced or that passes the limit raises. Without, it
        # would run eagerly.
        compiled = torch.compile(entry, backend=self._backend, dynamic=False, fullgraph=True)
        if compiled is entry or config.disable:
            raise InputError(
                "torch.compile is switched off, so no graph can be made. Unset TORCHDYNAMO_DISABLE "
                "and TORCH_COMPILE_DISABLE, or set HPU_ATTN_GRAPHS=false."
            )
        return compiled

    def _backend(self, module: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        self._traces += 1
        if any(node.target is move_rows for node in module.graph.nodes):
            return module.forward
        return compile_in_pieces(module, inputs, lookup_backend("hpu_backend"))


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The end of any other graph would end a capture too."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo files graphs by code object, and tries each one's guards in turn on every call."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
