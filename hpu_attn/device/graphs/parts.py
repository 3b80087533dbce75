"""The graphs that run at a forward pass's cuts: one part of the step, in each layer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from hpu_attn.device.base import Device
from hpu_attn.device.cuts import Arguments, Cut, CutLayer, PartReplay, Program

# What one part of a step runs at each cut.
ProgramsByCut = Mapping[Cut, Program]


class PartWork(NamedTuple):
    """All that the layers do for one part. They come in groups that take the same arguments."""

    layers: Sequence[Sequence[CutLayer]]
    # It makes each group's arguments, such as masks, from the part's inputs on the device.
    arguments: Callable[[Any], Sequence[Any]]


@dataclass(frozen=True)
class PartProgram:
    """One shape of a part, on its static inputs. A call runs it in every layer, as warm-up does."""

    work: PartWork
    inputs: Any
    device: Device
    replays: Mapping[Cut, PartReplay] | None = None  # if it is captured

    def __call__(self) -> None:
        for program in self.by_cut().values():
            program()

    def by_cut(self) -> ProgramsByCut:
        """Bind each layer's work to the inputs as they are now, which may then be loaded anew."""
        programs: dict[Cut, Program] = {}
        for layer, arguments in self._calls():
            if self.replays is None:
                programs[layer.cut] = partial(self._run_without_graph, layer, arguments)
            else:
                programs[layer.cut] = partial(self.replays[layer.cut], arguments)
        return programs

    def captured(self) -> "PartProgram":
        capture = self.device.graphs.capture_part
        replays = {layer.cut: capture(layer, arguments) for layer, arguments in self._calls()}
        return replace(self, replays=replays)

    def _calls(self) -> list[tuple[CutLayer, Arguments]]:
        by_group = [_copied(record) for record in self.work.arguments(self.inputs)]
        self.device.runtime.launch()
        groups = zip(self.work.layers, by_group, strict=True)
        return [(layer, arguments) for layers, arguments in groups for layer in layers]

    def _run_without_graph(self, layer: CutLayer, arguments: Arguments) -> None:
        layer.run_part(arguments.record)
        self.device.runtime.launch()  # Lazy mode would compile it anew with whatever follows.


@contextmanager
def at_cuts(parts: Iterable[ProgramsByCut]) -> Iterator[None]:
    """Within it, a forward pass runs these parts at its cuts. Otherwise it runs none."""
    cuts = set()
    try:
        for part in parts:
            for cut, program in part.items():
                cuts.add(cut)
                cut.programs.append(program)
        yield
    finally:
        for cut in cuts:
            cut.programs.clear()


def _copied(record: Any) -> Arguments:
    """A step may have a shape twice, and an HPUGraph cannot take a view as an argument."""
    leaves, structure = tree_flatten(record)
    copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    tensors = [leaf for leaf in copies if isinstance(leaf, Tensor)]
    return Arguments(tree_unflatten(copies, structure), tensors)
