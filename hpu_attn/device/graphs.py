"""Graphs: a program's device work, recorded once and replayed."""

from collections.abc import Callable

import torch
from torch.fx.experimental.proxy_tensor import make_fx

# A program reads and writes tensors that keep their addresses, so it has no arguments or result.
Program = Callable[[], None]


def capture_on_cpu(program: Program) -> Program:
    """Trace to ATen calls. Like a device's graph, it freezes scalars, branches and addresses."""
    # A function that is already under torch.compile, as a few of vLLM's are, runs as it is written.
    with torch._dynamo.config.patch(error_on_nested_fx_trace=False):
        return make_fx(lambda: program())().forward


def capture_on_cuda(program: Program, pool: tuple[int, int]) -> Program:
    # Libraries set up their workspaces on first use, which a capture does not allow.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        program()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):  # type: ignore[arg-type]
        program()
    return graph.replay


def readable_on_host(tensor: torch.Tensor) -> bool:
    """Whether reading the values is free: not on an accelerator, fake, or being compiled."""
    return not torch.compiler.is_compiling() and tensor.is_cpu and type(tensor) is torch.Tensor
