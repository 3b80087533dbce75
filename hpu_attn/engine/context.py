"""Where layers find the inputs of the forward pass that is running."""

from collections.abc import Sequence
from typing import Generic, TypeVar

Value = TypeVar("Value")


class ContextEntry(Generic[Value]):
    """What the context holds for some of the layers, such as those of one cache group.

    A layer keeps its entry, and looks nothing up by name or number. Such a key would become a
    constant of the layer's compiled graph, which then could serve no other layer.
    """

    def __init__(self) -> None:
        self.value: Value | None = None

    def read(self) -> Value:
        assert self.value is not None, "No forward pass is running."
        return self.value


class ForwardContext:
    """A forward pass opens it before the model runs, and closes it afterwards."""

    def __init__(self, entries: Sequence[ContextEntry]) -> None:
        self._entries = entries

    def open(self, values: Sequence[object]) -> None:
        for entry, value in zip(self._entries, values, strict=True):
            entry.value = value

    def close(self) -> None:
        """A graph would have to return any tensor that stayed in an entry."""
        for entry in self._entries:
            entry.value = None
