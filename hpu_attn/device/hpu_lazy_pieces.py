"""Captures a program that has cuts as one HPUGraph for each piece between them.

Without its tensor cache a graph frees its results, so the next piece could not read them. It would
keep those that are marked as outputs, but then every layer of every size would hold its residual.
So a piece copies what a later one reads into a static buffer, which all layers use in turn, and
the later piece is given the buffer in that result's place.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from hpu_attn.device.cuts import Program


class _Result(NamedTuple):
    """Names a tensor that the program computes, in a way that is the same in every run."""

    piece: int
    call: int
    position: int  # among the results of that call


class _Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _Crossing(NamedTuple):
    form: _Form
    last_piece: int  # that reads it


class ResultWatch(TorchFunctionMode):
    """Follows one run of a program, to find the results that a later piece reads."""

    def __init__(self) -> None:
        super().__init__()
        self.crossings: dict[_Result, _Crossing] = {}
        self._piece = 0
        self._calls = 0
        self._names = WeakIdKeyDictionary()
        self._tensors: WeakValueDictionary[_Result, Tensor] = WeakValueDictionary()
        self._carried: dict[_Result, Tensor] = {}  # the buffers that stand in for results

    def at_cut(self, programs: Sequence[Program]) -> None:
        self._piece += 1
        self._calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors_in((args, kwargs))
        earlier = [tensor for tensor in inputs if self._is_of_an_earlier_piece(tensor)]
        if earlier:
            args, kwargs = tree_map_only(Tensor, self._stand_in, (args, kwargs))
        returned = func(*args, **kwargs)
        for tensor in earlier:
            if returned is self._stand_in(tensor):  # as an operator gives that works in place
                returned = tensor

        results = _tensors_in(returned)
        if not results and returned is not None:  # It has asked for a size or a type.
            return returned
        for tensor in earlier:
            form = _Form(tensor.shape, tensor.dtype, tensor.device)
            self.crossings[self._names[tensor]] = _Crossing(form, self._piece)
        self._calls += 1
        for position, tensor in enumerate(results):
            if not any(tensor is given for given in inputs):
                name = _Result(self._piece, self._calls, position)
                self._names[tensor] = name
                self._tensors[name] = tensor
        return returned

    def _is_of_an_earlier_piece(self, tensor: Tensor) -> bool:
        name = self._names.get(tensor)
        return name is not None and name.piece < self._piece

    def _stand_in(self, tensor: Tensor) -> Tensor:
        return self._carried.get(self._names.get(tensor), tensor)


class Piece(NamedTuple):
    graph: Any  # an HPUGraph
    programs: Sequence[Program]  # of the cut at which it ends


@dataclass(frozen=True)
class PiecewiseGraph:
    pieces: Sequence[Piece]

    def __call__(self) -> None:
        for piece in self.pieces:
            piece.graph.replayV3([])
            for program in piece.programs:
                program()


class PiecewiseCapture(ResultWatch):
    """Captures a second run of the program, in which `watched` has found the crossings."""

    def __init__(self, watched: ResultWatch, new_graph: Callable[[], Any]) -> None:
        super().__init__()
        self._expected = watched.crossings
        self._buffers = _buffers_for(watched.crossings)
        self._new_graph = new_graph
        self._pieces: list[Piece] = []

    def capture(self, program: Program) -> PiecewiseGraph:
        self._graph = begin_capture(self._new_graph(), [])
        try:
            with self:
                program()
        finally:
            self._graph.capture_end()
        self._keep_piece(programs=())
        if self.crossings != self._expected:
            raise RuntimeError("The model computes other tensors each time, so it has no graph.")
        return PiecewiseGraph(self._pieces)

    def at_cut(self, programs: Sequence[Program]) -> None:
        for name, buffer in self._buffers.items():
            if name.piece == self._piece:
                buffer.copy_(self._tensors[name])
                self._carried[name] = buffer
        self._graph.capture_end()
        self._keep_piece(programs)
        super().at_cut(programs)
        self._graph = begin_capture(self._new_graph(), [])

    def _keep_piece(self, programs: Sequence[Program]) -> None:
        finish_capture(self._graph, [])
        self._pieces.append(Piece(self._graph, programs))


def begin_capture(graph: Any, inputs: list[Tensor]) -> Any:
    """Do what the runtime's `wrap_in_hpu_graph_func` does first, if the tensor cache is off."""
    graph.capture_begin(dry_run=True)
    graph.mark_user_inputs(inputs)
    return graph


def finish_capture(graph: Any, inputs: list[Tensor]) -> None:
    """Do what that function does after `capture_end`: free all results, and run the graph."""
    graph.mark_user_outputs([])
    graph.replayV3(inputs)


def _buffers_for(crossings: dict[_Result, _Crossing]) -> dict[_Result, Tensor]:
    """Results may have the same buffer, if no piece has to do with both."""
    buffers = {}
    by_form: dict[_Form, list[Tensor]] = defaultdict(list)
    busy_until: dict[int, int] = {}  # the last piece that reads each buffer, by its id
    for name, crossing in sorted(crossings.items()):
        form = crossing.form
        free = [buffer for buffer in by_form[form] if busy_until[id(buffer)] < name.piece]
        if not free:
            with torch.inference_mode(False):
                free.append(torch.zeros(form.shape, dtype=form.dtype, device=form.device))
            by_form[form].append(free[0])
        buffers[name] = free[0]
        busy_until[id(free[0])] = crossing.last_piece
    return buffers


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
