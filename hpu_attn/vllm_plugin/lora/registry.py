"""Which adapters the workers hold on the host. The engine core decides that for all of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hpu_attn.config.errors import InputError

REFUSAL = "The LoRA adapter {!r} cannot be loaded"


class Outcome(NamedTuple):
    """One rank's answer to a load."""

    digest: str = ""
    unplaced: Sequence[str] = ()  # the adapter's modules for which this rank has no layer
    error: str = ""


class _Entry(NamedTuple):
    name: str
    path: str
    digest: str


class Registry:
    """An id can be given to other weights at any time, so a request keeps its adapter's digest.

    `rpc` calls a method of every worker, and `in_use` gives the digests of unfinished requests.
    """

    def __init__(
        self, rpc: Callable[..., list[Any]], in_use: Callable[[], set[str]], capacity: int
    ) -> None:
        self._rpc = rpc
        self._in_use = in_use
        self._capacity = capacity
        self._entries: dict[int, _Entry] = {}  # by id, the least recently used first
        self._pinned: set[int] = set()

    def load(self, id: int, name: str, path: str, again: bool) -> str:
        """Gives the adapter's digest. After an error, what the id stood for is still loaded."""
        entry = self._entries.get(id)
        if entry and entry[:2] == (name, path) and not again:
            self._entries[id] = self._entries.pop(id)
            return entry.digest
        outcomes = self._rpc("load_adapter", args=(path,))
        if cause := _objection(outcomes):
            self._drop_the_unneeded()
            raise InputError(f"{REFUSAL.format(name)} from {path}: {cause}")
        self._entries.pop(id, None)
        self._entries[id] = _Entry(name, path, outcomes[0].digest)
        self._drop_the_unneeded()
        return outcomes[0].digest

    def remove(self, id: int) -> bool:
        """Requests that have begun with it finish with it."""
        self._pinned.discard(id)
        was_loaded = self._entries.pop(id, None) is not None
        self._drop_the_unneeded()
        return was_loaded

    def pin(self, id: int) -> bool:
        self._pinned |= {id} & self._entries.keys()
        return id in self._pinned

    def ids(self) -> set[int]:
        return set(self._entries)

    def _drop_the_unneeded(self) -> None:
        in_use = self._in_use()
        older = [*self._entries.items()][:-1]
        idle = [id for id, entry in older if entry.digest not in in_use and id not in self._pinned]
        for id in idle[: max(0, len(self._entries) - self._capacity)]:
            del self._entries[id]
        self._rpc("keep_adapters", args=(in_use | {x.digest for x in self._entries.values()},))


def _objection(outcomes: Sequence[Outcome]) -> str | None:
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        return errors[0]
    if len({outcome.digest for outcome in outcomes}) > 1:
        return "the ranks read different files. Load it again once they are all the same."
    # Each pipeline stage has only its own layers.
    if unplaced := set.intersection(*(set(outcome.unplaced) for outcome in outcomes)):
        return (
            f"it changes {min(unplaced)}, and the model has no such layer that takes an adapter. "
            "Check which model it was trained on. If it is this one, merge the adapter into the "
            "model, and serve that."
        )
    return None
