"""Opens a store, and keeps a dead or stalled one from holding up the engine."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from functools import partial
from importlib.util import find_spec
from typing import TypeVar

from hpu_attn.config.errors import InputError
from hpu_attn.pool.address import Address
from hpu_attn.pool.directory import DirectoryStore
from hpu_attn.pool.store import (
    DEFAULT_CAP,
    Backend,
    Data,
    Stamps,
    StoreDownError,
    StoreError,
    Usage,
)

logger = logging.getLogger(__name__)
T = TypeVar("T")
_SECONDS_BETWEEN_PROBES = 0.25
_SECONDS_FOR_A_HUNG_CALL = 30
_ROUND_TRIPS_TO_OPEN = 4  # Each may take the timeout.
# The timeout is for one call, so a long request's keys go in several.
_KEYS_PER_LOOKUP = 2**17
_KEYS_PER_PROMOTION = 2**14


def connect(address: Address) -> "Connection":
    store = _store_at(address)
    try:
        notices = _result(_in_background(store.open), _ROUND_TRIPS_TO_OPEN * address.timeout)
    except StoreError as error:
        store.close()
        raise InputError(
            f"The KV pool {address.name} cannot be reached: {error}. Check the URL and the store."
        ) from None
    return Connection(store, address, notices)


def _store_at(address: Address) -> Backend:
    if address.folder:
        return DirectoryStore(address.folder, address.max_size or DEFAULT_CAP)
    if not find_spec("redis"):
        raise InputError(f"The KV pool {address.name} needs redis-py. Install hpu-attn[redis].")
    from hpu_attn.pool.redis_store import RedisStore

    return RedisStore(address)


class Connection:
    """A store whose every call ends within the timeout. Any thread may use it.

    Once a call goes unanswered, later ones fail at once, until a probe in the background gets
    through. So requests do not each wait for the timeout. Reads and writes fail apart, since a
    store whose writes hang may still serve loads.
    """

    def __init__(self, backend: Backend, address: Address, notices: list[str]) -> None:
        self.backend = backend
        self._address = address
        self.notices = notices  # what start-up found that the store cannot do
        self._outages: dict[str, str] = {}  # the cause, for "reads" and for "writes"
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def holds(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        step = max(_KEYS_PER_LOOKUP // max(map(len, groups), default=1), 1)
        found = []
        for start in range(0, len(groups), step):
            found += self._call("reads", partial(self.backend.holds, groups[start : start + step]))
        return found

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._call("reads", lambda: self.backend.get(keys))

    def put(self, entries: Mapping[str, Data], stamps: Stamps) -> int:
        return self._call("writes", lambda: self.backend.put(entries, stamps))

    def promote(self, stamps: Stamps) -> int:
        # The highest go first, so that a block stays above those that follow it if a call fails.
        keys = sorted(stamps, key=stamps.__getitem__, reverse=True)
        for start in range(0, max(len(keys), 1), _KEYS_PER_PROMOTION):
            part = {key: stamps[key] for key in keys[start : start + _KEYS_PER_PROMOTION]}
            highest = self._call("writes", partial(self.backend.promote, part))
        return highest

    def label(self, labels: Mapping[str, bytes]) -> None:
        self._call("writes", lambda: self.backend.label(labels))

    def labels(self) -> dict[str, bytes]:
        return self._call("reads", self.backend.labels)

    def entry_keys(self) -> Iterator[str]:
        """This alone has no timeout, so it belongs in a thread that nothing waits for."""
        return self.backend.entry_keys()

    def usage(self) -> Usage:
        return self._call("writes", self.backend.usage)

    def close(self) -> None:
        self._closed.set()
        self.backend.close()

    def _call(self, kind: str, call: Callable[[], T]) -> T:
        if outage := self._outages.get(kind):
            raise StoreDownError(outage)
        outcome = _in_background(call)
        try:
            return _result(outcome, self._address.timeout)
        except StoreDownError as error:
            with self._lock:
                if kind not in self._outages:
                    self._outages[kind] = str(error) or "No answer"
                    _in_background(lambda: self._probe(kind, outcome))
            raise

    def _probe(self, kind: str, unanswered: futures.Future[T]) -> None:
        # A store may answer pings while it hangs, as a folder does whose lock is held.
        futures.wait([unanswered], _SECONDS_FOR_A_HUNG_CALL)
        while not self._closed.wait(_SECONDS_BETWEEN_PROBES):
            try:
                self.backend.ping()
            except StoreError:
                continue
            logger.info("The KV pool %s answers again, so %s resume.", self._address.name, kind)
            del self._outages[kind]
            return


def _result(outcome: futures.Future[T], seconds: float) -> T:
    if not futures.wait([outcome], seconds).done:
        raise StoreDownError(f"No answer within {seconds:g} s")
    return outcome.result()


def _in_background(call: Callable[[], T]) -> futures.Future[T]:
    """A read from a hung file system cannot be interrupted, so it is left behind in a thread.

    An executor's threads would not do: Python waits for them when it exits.
    """
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="kv-pool", daemon=True).start()
    return outcome
