"""A Gaudi's graphs: by torch.compile, its default, or by HPUGraph in lazy mode."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import lookup_backend

from hpu_attn.config.errors import InputError
from hpu_attn.device.graph_backend import GraphBackend, Program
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

    def capture(self, program: Program) -> Program:
        replay = self._runtime.hpu.wrap_in_hpu_graph_func(program, disable_tensor_cache=True)
        collects = gc.isenabled()
        gc.disable()  # The end of any other graph would end this capture too.
        try:
            replay()  # The first call captures.
        finally:
            if collects:
                gc.enable()
        return replay

    def write_rows(self, buffer: Tensor, rows: Tensor) -> None:
        # A write through a view makes a new version of the buffer, which the graph would free.
        buffer.index_copy_(0, torch.arange(len(rows), device=rows.device), rows.to(buffer.dtype))

    def launch_after(self, modules: Iterable[nn.Module]) -> None:
        # Like layers then share one recipe, and the card starts while the host queues the rest.
        for module in modules:
            module.register_forward_hook(lambda *_: self._runtime.launch())


class CompiledGraphs(_HpuGraphs):
    name = "torch.compile"
    holds_memory = False  # A recipe takes its memory whether or not we keep a graph for it.

    def __init__(self, runtime: HpuRuntime) -> None:
        super().__init__(runtime)
        self.compile_regions = self._compile_regions
        self._traces = 0  # They count as compilations: a recipe from the disk does not save one.
        self._has_regions = self._entered_region = False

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


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo files graphs by code object, and tries each one's guards in turn on every call."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
