"""Graphs: a program's device work, recorded once and replayed."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.fx.experimental import proxy_tensor

from hpu_attn.device.cuts import Arguments, CutLayer, PartReplay, Program


def capture_on_cpu(program: Program, inputs: Sequence[torch.Tensor] = ()) -> Callable[..., None]:
    """Trace to ATen calls. Like a device's graph, it freezes scalars, branches and addresses.

    The result takes an argument in the place of each of `inputs`, which the program reads.
    """
    with (
        # A function under torch.compile, as a few of vLLM's are, runs as it is written.
        torch._dynamo.config.patch(error_on_nested_fx_trace=False),
        # Nothing reads the fake tensor that each node would get, in most of the trace's time.
        patch.object(proxy_tensor, "set_meta", lambda proxy, value: proxy),
    ):
        return proxy_tensor.make_fx(lambda *_: program())(*inputs).forward


class GraphBackend:
    """That of the CPU."""

    name = "make_fx"
    by_default = False  # whether the device serves from graphs unless it is told not to
    # Whether each graph holds memory of its own, so that a budget can stop further captures.
    holds_memory = True
    # Whether the graphs need their share of memory only for compiled code, and so can lend some.
    lends_memory = False
    # Whether a graph holds some activations of every layer, so that long prompts are left out.
    keeps_activations = False
    # Makes each module a graph of its own, which those of the same class and shapes share. Only a
    # back end whose graphs take their tensors as arguments has it.
    compile_regions: Callable[[Iterable[nn.Module]], None] | None = None

    def capture(self, program: Program) -> Program:
        """Record `program`, which may run in the process, and return what replays it."""
        return capture_on_cpu(program)

    def capture_with_cuts(self, program: Program) -> Program:
        """Do what `capture` does for a program that reaches cuts, where the host takes over."""
        return self.capture(program)

    def capture_part(self, layer: CutLayer, example: Arguments) -> PartReplay:
        """Record what a layer does for a part, which may run in the process."""
        replay = capture_on_cpu(lambda: layer.run_part(example.record), example.tensors)
        return lambda arguments: replay(*arguments.tensors)

    def at_cut(self, programs: Sequence[Program]) -> None:
        """Run a cut's programs. A capture records that it runs whichever the list holds by then."""

        def run_programs() -> None:
            for program in programs:
                program()

        if tracing := proxy_tensor.get_proxy_mode():
            tracing.tracer.create_node("call_function", run_programs, (), {})
        else:
            run_programs()

    def write_rows(self, buffer: torch.Tensor, rows: torch.Tensor) -> None:
        """Do `buffer[: len(rows)] = rows`, for a buffer that a graph reads or writes."""
        buffer[: len(rows)].copy_(rows)

    def outside_graphs(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give what runs a function whose operators the device has only within a compiled graph."""
        return function

    def launch_after(self, modules: Iterable[nn.Module]) -> None:
        """Where operators queue up until a launch, let each of these modules end with one."""

    def compiling_only(self) -> AbstractContextManager[object]:
        """Within it the device may compile programs without running them, which is quicker."""
        return nullcontext()

    def compilations(self) -> int:
        """How often the device's compiler has run, where it also runs outside `capture`."""
        return 0


def readable_on_host(tensor: torch.Tensor) -> bool:
    """Whether reading the values is free: not on an accelerator, fake, or being compiled."""
    return not torch.compiler.is_compiling() and tensor.is_cpu and type(tensor) is torch.Tensor
