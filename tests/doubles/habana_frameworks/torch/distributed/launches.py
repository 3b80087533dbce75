"""Follows lazy mode's queue, to count its launches. The real runtime has no such module.

A `mark_step` launches what is queued as one recipe, and a collective is a launch of its own. A
collective on a view takes two more, which copy the view out of its base and back. Owners of cards
counted 7 recipes a layer with views before both all-reduces, and 3 without.
"""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from habana_frameworks import machine

_COPIES = ("clone", "contiguous", "copy_", "to", "_to_copy")


class Launches(TorchDispatchMode):
    """Within it the lazy process group also knows what is queued, and is stricter."""

    active = None

    def __init__(self):
        super().__init__()
        self.launched = []  # "recipe", or the name of a collective
        self.beside_collectives = []  # each copy or view that a collective reads or gives to a copy
        self._queued = []
        self._mark_steps = machine.calls["mark_step"]
        self._makers = WeakIdKeyDictionary()  # what last wrote each tensor

    def __enter__(self):
        Launches.active = self
        return super().__enter__()

    def __exit__(self, *error):
        Launches.active = None
        self._launch_queue()
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "c10d" in func.namespace or func.namespace == "hccl":
            return result
        self._heed_mark_steps()
        name = func.overloadpacket.__name__
        inputs = _tensors((args, kwargs))
        for output in _tensors(result):
            if func._schema.is_mutable:
                self._note(name, inputs, output)
            elif any(output is given for given in inputs):
                pass  # It changed nothing, as a cast to the same dtype does.
            elif any(_share_memory(output, given) for given in inputs):
                self._makers[output] = "view"
            elif "empty" in name:
                self._makers[output] = "empty"
            else:
                self._note(name, inputs, output)
        return result

    def collective(self, name, tensors):
        self._heed_mark_steps()
        if self._queued:
            raise RuntimeError(f"{name} needs a mark_step after {self._queued[-1]}.")
        for tensor in tensors:
            maker = self._makers.get(tensor)
            if maker == "empty" and machine.capturing:
                raise RuntimeError(f"In a graph, {name} cannot take a tensor that nothing wrote.")
            if maker == "view" or maker in _COPIES:
                self.beside_collectives.append(f"{maker} before {name}")
            if maker == "view":
                self.launched += ["recipe", "recipe"]
            self._makers[tensor] = "collective"
        self.launched.append(name)

    def _note(self, name, inputs, output):
        if name in _COPIES and any(self._makers.get(x) == "collective" for x in inputs):
            self.beside_collectives.append(f"{name} after a collective")
        self._makers[output] = name
        self._queued.append(name)

    def _heed_mark_steps(self):
        if self._mark_steps != machine.calls["mark_step"]:
            self._mark_steps = machine.calls["mark_step"]
            self._launch_queue()

    def _launch_queue(self):
        if self._queued:
            self.launched.append("recipe")
        self._queued = []


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _share_memory(one, other):
    return one.untyped_storage()._cdata == other.untyped_storage()._cdata
