"""Opens a store, and keeps a dead or stalled one from holding up the engine."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from importlib.util import find_spec
from typing import TypeVar

from hpu_attn.errors import InputError
from hpu_attn.pool.address import Address
from hpu_attn.pool.directory import DirectoryStore
from hpu_attn.pool.store import Data, Store, StoreDownError, StoreError

logger = logging.getLogger(__name__)
T = TypeVar("T")
_SECONDS_BETWEEN_PROBES = 0.25
_SECONDS_FOR_A_HUNG_CALL = 30


def connect(address: Address) -> "Connection":
    connection = Connection(_store_at(address), address)
    try:
        connection.ping()
    except StoreError as error:
        connection.close()
        raise InputError(
            f"The KV pool {address.name} cannot be reached: {error}. "
            "Check the URL and the store, or start without a pool."
        ) from None
    return connection


def _store_at(address: Address) -> Store:
    if address.folder:
        return DirectoryStore(address.folder, address.max_size)
    if not find_spec("redis"):
        raise InputError(f"The KV pool {address.name} needs redis-py. Install hpu-attn[redis].")
    from hpu_attn.pool.redis_store import RedisStore

    return RedisStore(address)


class Connection:
    """A store whose every call ends within the timeout.

    Once a call goes unanswered, later ones fail at once, until a probe in the background gets
    through. So requests do not each wait for the timeout.
    """

    def __init__(self, store: Store, address: Address) -> None:
        self._store, self._address = store, address
        self._outage: str | None = None
        self._closed = threading.Event()

    def ping(self) -> None:
        self._call(self._store.ping)

    def holds(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        return self._call(lambda: self._store.holds(groups))

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._call(lambda: self._store.get(keys))

    def put(self, entries: Mapping[str, Data]) -> None:
        self._call(lambda: self._store.put(entries))

    def close(self) -> None:
        self._closed.set()
        self._store.close()

    def _call(self, call: Callable[[], T]) -> T:
        if outage := self._outage:
            raise StoreDownError(outage)
        outcome = _in_background(call)
        try:
            if not futures.wait([outcome], self._address.timeout).done:
                raise StoreDownError(f"No answer within {self._address.timeout:g} s")
            return outcome.result()
        except StoreDownError as error:
            self._outage = str(error) or "No answer"
            _in_background(lambda: self._probe(outcome))
            raise

    def _probe(self, unanswered: futures.Future[T]) -> None:
        # A store may answer pings while it hangs, as a folder does whose lock is held.
        futures.wait([unanswered], _SECONDS_FOR_A_HUNG_CALL)
        while not self._closed.wait(_SECONDS_BETWEEN_PROBES):
            try:
                self._store.ping()
            except StoreError:
                continue
            logger.info("The KV pool %s answers again.", self._address.name)
            self._outage = None
            return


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
