"""Looks through a whole store, for `hpu-attn pool`. Engines may go on using it meanwhile."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from hpu_attn.config.errors import InputError
from hpu_attn.pool.header import EntryError, LaterFormatError
from hpu_attn.pool.keys import space_in
from hpu_attn.pool.labels import Label, read_label
from hpu_attn.pool.store import Backend, Listed

Progress = Callable[[Iterator[Listed]], Iterable[Listed]]
_BATCH_BYTES = 2**24
_BATCH_ENTRIES = 256


@dataclass
class Holding:
    """The entries of one key space. That is None for files that do not tell theirs."""

    space: str | None
    label: Label | None
    entries: int = 0
    bytes: int = 0
    faults: Counter[str] = field(default_factory=Counter)  # of damaged entries, by cause
    later_format: int = 0  # entries that only a later release can check
    removed: int = 0


class Inventory:
    """Each method walks the store once, and gives what it met, the largest key space first."""

    def __init__(self, store: Backend, progress: Progress = iter) -> None:
        self._store = store
        self._progress = progress
        self._labels = {space: read_label(label) for space, label in store.labels().items()}
        self._holdings: dict[str | None, Holding] = {}

    def show(self) -> list[Holding]:
        for _ in self._walk():
            pass
        return self._met()

    def verify(self, removes: bool) -> list[Holding]:
        from hpu_attn.pool.entry import verify  # It imports torch, which takes seconds.

        for batch in self._walk():
            damaged = []
            for entry, content in zip(batch, self._store.read(batch), strict=True):
                try:
                    if content is not None:  # Otherwise it was evicted just now.
                        verify(entry.key, content)
                except LaterFormatError:
                    self._holding(entry).later_format += 1
                except EntryError as error:
                    self._holding(entry).faults[str(error)] += 1
                    damaged.append(entry)
            if removes:
                self._remove(damaged)
        return self._met()

    def purge(self, model: str) -> list[Holding]:
        """`model` is a model's name, for all of its key spaces, or the name of one key space."""
        labelled = [
            space for space, label in self._labels.items() if label and label.model == model
        ]
        spaces = {model, *labelled}
        for batch in self._walk(lambda entry: space_in(entry.key) in spaces):
            self._remove(batch)
        if not (labelled or self._holdings):
            names = sorted({label.model for label in self._labels.values() if label})
            raise InputError(
                f"The KV pool holds no model or key space named {model!r}. Its named models are "
                f"{', '.join(map(repr, names)) or 'none'}; `hpu-attn pool show` lists the rest."
            )
        self._store.unlabel([*spaces & self._labels.keys()])
        return self._met()

    def _walk(self, wanted: Callable[[Listed], bool] | None = None) -> Iterator[list[Listed]]:
        self._holdings = {}
        batch = []
        size = 0
        for entry in filter(wanted, self._progress(self._store.listing())):
            holding = self._holding(entry)
            holding.entries += 1
            holding.bytes += entry.size
            batch.append(entry)
            size += entry.size
            if size >= _BATCH_BYTES or len(batch) == _BATCH_ENTRIES:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch

    def _holding(self, entry: Listed) -> Holding:
        if (space := space_in(entry.key)) not in self._holdings:
            self._holdings[space] = Holding(space, self._labels.get(space or ""))
        return self._holdings[space]

    def _remove(self, entries: list[Listed]) -> None:
        if entries:
            self._store.remove(entries)
        for entry in entries:
            self._holding(entry).removed += 1

    def _met(self) -> list[Holding]:
        return sorted(self._holdings.values(), key=lambda held: (-held.bytes, held.space or ""))
