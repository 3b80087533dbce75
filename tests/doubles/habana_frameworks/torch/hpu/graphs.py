"""HPU graphs. A replay repeats the recorded operators on the recorded tensors, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from habana_frameworks import machine
from habana_frameworks.torch import hpu
from habana_frameworks.torch.internal.bridge_config import get_pt_compile_only_mode

if not machine.lazy:
    raise ImportError("HPU graphs exist only in lazy mode.")


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace and not machine.lazy_collectives:
            raise RuntimeError("A collective in a graph needs PT_HPU_ENABLE_LAZY_COLLECTIVES.")
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.promote_types.default:  # It takes types, and gives one as an int.
            return result
        if isinstance(result, bool | int | float):
            raise RuntimeError(f"{func} reads a value on the host, which a replay would not do.")
        self.steps.append((func, (args, kwargs or {}), result))
        return result


class HPUGraph:
    def __init__(self):
        self._recorder, self._bytes = None, 0

    def capture_begin(self, dry_run=False):
        if machine.capturing:
            raise RuntimeError("A capture is already in progress.")
        hpu.init()
        machine.capturing, self._recorder = True, _Recorder().__enter__()

    def capture_end(self):
        self._recorder.__exit__(None, None, None)
        machine.capturing = False
        machine.calls["capture"] += 1
        self._bytes = 64 * len(self._recorder.steps)
        machine.bytes_in_use += self._bytes

    def replay(self, asynchronous=False):
        if machine.capturing or self._recorder is None:
            raise RuntimeError("A graph can be replayed only once its capture has ended.")
        if get_pt_compile_only_mode():
            return
        machine.calls["replay"] += 1
        fresh = {}
        with torch.inference_mode():
            for func, arguments, recorded in self._recorder.steps:
                args, kwargs = tree_map_only(torch.Tensor, lambda x: fresh.get(id(x), x), arguments)
                results = tree_leaves(func(*args, **kwargs))
                fresh.update(zip(map(id, tree_leaves(recorded)), results, strict=True))

    def __del__(self):
        machine.bytes_in_use -= self._bytes


class graph:
    def __init__(self, hpu_graph, stream=None, dry_run=False):
        self._graph, self._dry_run = hpu_graph, dry_run

    def __enter__(self):
        hpu.synchronize()
        self._graph.capture_begin(self._dry_run)

    def __exit__(self, exc_type, exc_value, traceback):
        self._graph.capture_end()
