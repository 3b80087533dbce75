"""HPU graphs. A replay repeats the recorded operators on the recorded tensors, and no Python.

A graph keeps each `empty` that it writes and each tensor of a collective. With its tensor cache it
also keeps each result that is alive at a `mark_step`. Without, it frees those, even the ones that
Python still holds, and the new version of any tensor that it writes through a view. A later
graph that reads such a result therefore finds nothing there.

`replayV3` gives a graph other tensors in the place of those that were marked as its inputs. The
bridge matches them by identity, so a view is not matched: the graph reads its base.
"""

import os
from functools import cache
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from habana_frameworks import machine
from habana_frameworks.torch import hpu
from habana_frameworks.torch.internal.bridge_config import get_pt_compile_only_mode

if not machine.lazy:
    raise ImportError("HPU graphs exist only in lazy mode.")

_BYTES_PER_OPERATOR = 64  # of the recipe itself


class _Result(NamedTuple):
    """Stands for a tensor that an earlier operator of the same graph gives."""

    number: int


class _Input(NamedTuple):
    """Stands for a tensor that each replay is given."""

    position: int


class _Allocation(NamedTuple):
    storage: StorageWeakRef
    size: int
    is_empty: bool


class _Recorder(TorchDispatchMode):
    """It holds no result, so that it can tell which ones the program still does."""

    def __init__(self):
        super().__init__()
        self.steps = []  # each operator, its arguments, and the numbers of its results
        self.allocations = {}  # by the storage's address, as are the two sets
        self.always_kept = set()
        self.cached = set()
        self.written_through_views = []
        self.interrupted = False
        self.inputs = {}  # by the id of each marked tensor
        self._token = object()
        self._results = 0
        self.recipes = 0  # one for each mark_step that finds something queued
        self._launched_steps = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.ops.aten.promote_types.default:  # It takes types, and gives one as an int.
            return result
        if isinstance(result, bool | int | float):
            raise RuntimeError(f"{func} reads a value on the host, which a replay would not do.")
        for position, name in _written_arguments(func):
            for tensor in _tensors(args[position] if position < len(args) else kwargs.get(name)):
                self._note_write(func, tensor)
        inputs = _tensors((args, kwargs))
        arguments = _mapped(self._recorded, (args, kwargs))
        numbers = [self._note_result(func, x, inputs) for x in _tensors(result)]
        self.steps.append((func, arguments, numbers))
        return result

    def mark_step(self):
        if len(self.steps) > self._launched_steps:
            self.recipes += 1
        self._launched_steps = len(self.steps)
        self.cached.update(self.alive())

    def alive(self):
        return [key for key, x in self.allocations.items() if not x.storage.expired()]

    def _recorded(self, value):
        if id(value) in self.inputs:
            return self.inputs[id(value)]
        token, number = getattr(value, "recorded_as", (None, None))
        return _Result(number) if token is self._token else value

    def _note_write(self, func, tensor):
        if allocation := self.allocations.get(_address(tensor)):
            if allocation.is_empty or func.namespace == "hccl":
                self.always_kept.add(_address(tensor))
        elif (
            self._recorded(tensor) is not tensor or tensor.nbytes < tensor.untyped_storage().size()
        ):
            self.written_through_views.append(f"{func} on {[*tensor.shape]}")

    def _note_result(self, func, tensor, inputs):
        if any(tensor is given for given in inputs):
            return None
        if _address(tensor) not in map(_address, inputs):
            storage = tensor.untyped_storage()
            allocation = _Allocation(
                StorageWeakRef(storage), storage.size(), "empty" in func.name()
            )
            self.allocations[_address(tensor)] = allocation
        self._results += 1
        tensor.recorded_as = self._token, self._results
        return self._results


@cache
def _written_arguments(func):
    arguments = enumerate(func._schema.arguments)
    return [(i, x.name) for i, x in arguments if x.alias_info and x.alias_info.is_write]


def _address(tensor):
    return tensor.untyped_storage()._cdata


def _tensors(tree):
    if isinstance(tree, dict):
        return _tensors([*tree.values()])
    if isinstance(tree, tuple | list):
        return [tensor for branch in tree for tensor in _tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _mapped(function, tree):
    if isinstance(tree, torch.Tensor | _Result | _Input):
        return function(tree)
    if isinstance(tree, dict):
        return {name: _mapped(function, branch) for name, branch in tree.items()}
    if isinstance(tree, tuple | list):
        return [_mapped(function, branch) for branch in tree]
    return tree


class HPUGraph:
    def __init__(self):
        self._recorder = None
        self._bytes = 0
        self._input_shapes = []

    def capture_begin(self, dry_run=False):
        """Even a dry run computes here, since that is how the double learns the shapes."""
        if machine.capturing:
            raise RuntimeError("A capture is already in progress.")
        hpu.init()
        self._recorder = _Recorder().__enter__()
        machine.capturing = self._recorder

    def capture_end(self):
        recorder = self._recorder
        recorder.__exit__(None, None, None)
        machine.capturing = None
        if recorder.interrupted:
            raise RuntimeError("Another graph was destroyed, which ended this capture early.")
        machine.calls["capture"] += 1
        recorder.mark_step()
        self._keep(recorder.always_kept | recorder.cached)

    def mark_user_inputs(self, static_tlist):
        if machine.capturing is None or machine.capturing is not self._recorder:
            raise RuntimeError("mark_user_inputs must be while capturing in progress.")
        for tensor in static_tlist:
            if tensor._base is not None or tensor.nbytes < tensor.untyped_storage().size():
                raise RuntimeError("A view is not matched as an input, so replays would ignore it.")
        self._input_shapes = [tensor.shape for tensor in static_tlist]
        self._recorder.inputs = {id(x): _Input(i) for i, x in enumerate(static_tlist)}

    def mark_user_outputs(self, static_tlist):
        """Turns the tensor cache off. A card fails only when something reads what is freed."""
        recorder = self._recorder
        if writes := recorder.written_through_views:
            raise RuntimeError(f"Without its tensor cache a graph loses {writes[0]}, a view.")
        kept = recorder.always_kept | set(map(_address, static_tlist))
        for address in set(recorder.alive()) - kept:
            weak = recorder.allocations[address].storage
            torch.UntypedStorage._new_with_weak_ptr(weak.cdata).fill_(0xFF)  # NaN, or -1
        self._keep(kept)

    def replay(self, asynchronous=False):
        self.replayV3([], asynchronous)

    def replayV3(self, tlistI, asynchronous=False):
        if [x.shape for x in tlistI] != self._input_shapes:
            raise RuntimeError("The sizes of a replay's inputs are not those that were marked.")
        if machine.capturing or self._recorder is None:
            raise RuntimeError("A graph can be replayed only once its capture has ended.")
        if get_pt_compile_only_mode():
            return
        machine.calls["replay"] += 1
        machine.calls["replayed_recipe"] += self._recorder.recipes
        results = {}

        def current(value):
            if isinstance(value, _Input):
                return tlistI[value.position]
            return results[value.number] if isinstance(value, _Result) else value

        with torch.inference_mode():
            for func, arguments, numbers in self._recorder.steps:
                args, kwargs = _mapped(current, arguments)
                results.update(zip(numbers, _tensors(func(*args, **kwargs)), strict=True))

    def _keep(self, addresses):
        allocations = self._recorder.allocations
        size = _BYTES_PER_OPERATOR * len(self._recorder.steps)
        size += sum(allocations[x].size for x in addresses if x in allocations)
        machine.bytes_in_use += size - self._bytes
        self._bytes = size

    def __del__(self):
        """As in the bridge, this also ends whichever capture is in progress."""
        machine.bytes_in_use -= self._bytes
        if machine.capturing:
            machine.capturing.interrupted = True


def wrap_in_hpu_graph_func(
    func, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None
):
    """The first call captures and runs, and later ones replay. The double takes no arguments."""
    graphs = []

    def forward():
        if graphs:
            graphs[0].replay(asynchronous)
            return
        graph = HPUGraph()
        graph.capture_begin()
        try:
            func()
        finally:
            graph.capture_end()
        variable = os.environ.get("PT_HPUGRAPH_DISABLE_TENSOR_CACHE")
        if disable_tensor_cache if variable is None else variable == "1":
            graph.mark_user_outputs([])
        graphs.append(graph)

    return forward
