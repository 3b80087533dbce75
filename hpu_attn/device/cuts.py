"""Cuts: places at which a program's graph ends, other graphs run, and its next graph begins."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# A program reads and writes tensors that keep their addresses, so it has no arguments or result.
Program = Callable[[], None]


@torch.compiler.allow_in_graph
def reach_cut(marker: Tensor) -> None:
    """Stand for a cut in a traced graph. A tracer's fake marker has nothing to run.

    The marker is an input of the graph and not a constant, so like layers can share that graph.
    """
    if run := getattr(marker, "run_at_cut", None):
        run()


class Cut:
    """A layer calls `reach` where its part of a graph should end.

    Nothing passes through a cut but what the layer has written to a static buffer.

    Args:
        at_cut: the graph back end's method of that name.
    """

    def __init__(self, at_cut: Callable[[Sequence[Program]], None]) -> None:
        # What runs here in the present step. Graphs keep this very list, so it changes in place.
        self.programs: list[Program] = []
        self._marker = torch.empty(0, device="cpu")
        vars(self._marker)["run_at_cut"] = partial(at_cut, self.programs)

    def reach(self) -> None:
        reach_cut(self._marker)


class CutLayer(Protocol):
    """A layer whose work on a step's parts runs at its cut."""

    @property
    def cut(self) -> Cut: ...

    def run_part(self, arguments: Any) -> None:
        """Run one part, from static buffers and into static buffers."""


class Arguments(NamedTuple):
    """What `run_part` is given. The tensors may be others at each call, but of the same shapes."""

    record: Any
    tensors: list[Tensor]  # all that the record holds. None of them is a view.


PartReplay = Callable[[Arguments], None]
