"""What the pool asks of a store, and how that can fail."""

from collections.abc import Mapping, Sequence
from typing import Protocol

Data = bytes | bytearray


class StoreError(OSError):
    """The store refused a call, as a full one refuses a write. Other calls may still work."""


class StoreDownError(StoreError):
    """The store does not answer."""


class Store(Protocol):
    """Bytes under text keys. Each call is one round trip, and a key may be evicted at any time."""

    def ping(self) -> None:
        """Raise StoreError unless the store can be reached."""

    def holds(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        """For each group, whether all of its keys are there. Asking counts as a use."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """None stands for a key that is not there."""

    def put(self, entries: Mapping[str, Data]) -> None:
        """A reader sees a key's old value or its new one, never a part."""

    def close(self) -> None: ...
