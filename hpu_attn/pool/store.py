"""What the pool asks of a store, and how that can fail."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

DEFAULT_CAP = 16 * 2**30  # bytes, for a store that is given none

Data = bytes | bytearray
Stamps = Mapping[str, int]  # by key. The entry with the lowest is evicted first; see `stamps.py`.


class StoreError(OSError):
    """The store refused a call, as a full one refuses a write. Other calls may still work."""


class StoreFullError(StoreError):
    """The store is at its own limit, and takes no write until something is removed."""


class StoreDownError(StoreError):
    """The store does not answer."""


class Usage(NamedTuple):
    size_bytes: int
    capacity_bytes: int


class Listed(NamedTuple):
    """An entry as a listing finds it."""

    name: str  # its file's, or its key
    key: str | None  # None if the file does not tell
    size: int


class Store(Protocol):
    """What an engine uses: bytes under text keys. A key may be evicted at any time."""

    def holds(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        """For each group, whether all of its keys are there."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """None stands for a key that is not there."""

    def put(self, entries: Mapping[str, Data], stamps: Stamps) -> int:
        """Returns how many entries were evicted for these, which may be among them.

        A reader sees a key's old value or its new one, never a part.
        """

    def promote(self, stamps: Stamps) -> int:
        """Raise the stamps of these entries, and return the highest in the store."""

    def label(self, labels: Mapping[str, bytes]) -> None:
        """Keep a description for each of these key spaces."""

    def labels(self) -> dict[str, bytes]:
        """The description of each key space that has one, by the space's name."""

    def entry_keys(self) -> Iterator[str]:
        """Walk the whole store, which may take long. Keys that are not ours may be among them."""

    def usage(self) -> Usage: ...

    def close(self) -> None: ...


class Backend(Store, Protocol):
    """A kind of store, with what start-up and `hpu-attn pool` need as well."""

    def open(self) -> list[str]:
        """Try all that we use. Raise StoreError if loads cannot work, and name what else cannot."""

    def ping(self) -> None:
        """Raise StoreError unless the store answers a read."""

    def listing(self) -> Iterator[Listed]: ...

    def read(self, entries: Sequence[Listed]) -> list[bytes | None]: ...

    def remove(self, entries: Sequence[Listed]) -> None: ...

    def unlabel(self, spaces: Sequence[str]) -> None: ...
