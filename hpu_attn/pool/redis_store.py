"""A store in Redis or Valkey, on one server or a cluster."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import redis
from redis.exceptions import NoPermissionError

from hpu_attn.pool.address import Address
from hpu_attn.pool.keys import space_in
from hpu_attn.pool.redis_client import PROBE, RedisClient
from hpu_attn.pool.redis_eviction import ORDER, Eviction, stamping
from hpu_attn.pool.redis_lookup import held_groups
from hpu_attn.pool.redis_memory import cap_of, usage_of
from hpu_attn.pool.store import (
    Data,
    Listed,
    Stamps,
    StoreDownError,
    StoreError,
    StoreFullError,
    Usage,
)

_LABELS = "hpu_attn:labels"
_NO_SET = f"{PROBE}:set"
_HASH = f"{PROBE}:hash"
# The commands that an engine uses, with arguments that leave no trace.
_TO_LOAD = {"TOUCH": (PROBE,), "MGET": (PROBE,)}
_TO_SAVE = {"MSET": (PROBE, "")}
_TO_LABEL = {"HSET": (_HASH, "", "")}
_TO_EVICT = {
    "ZADD": (_NO_SET, "XX", "GT", 0, ""),
    "ZCARD": (_NO_SET,),
    "ZMSCORE": (_NO_SET, ""),
    "ZPOPMIN": (_NO_SET,),
    "ZRANGE": (_NO_SET, 0, 0),
    "OBJECT IDLETIME": (_NO_SET,),
    "DEL": (PROBE,),
}
_OF_A_SERVER = {"INFO": (), "SCAN": (0,)}  # also to evict. A cluster takes none in a pipeline.


class RedisStore:
    def __init__(self, address: Address) -> None:
        self._client = RedisClient(address)
        self._max_size = address.max_size
        self._eviction: Eviction | None = None
        self._knows_memory = False  # whether INFO is allowed
        self._saves_refused = ""

    def open(self) -> list[str]:
        self._client.find_cluster()
        errors = self._try_commands()
        missing = [name for name, error in errors.items() if _is_lasting(error)]

        def lacking(*needed: str) -> str:
            names = ", ".join(name for name in needed if name in missing)
            return names and f"The server lacks or does not allow {names} on the keys hpu_attn:*"

        for name in errors.keys() & _TO_LOAD:
            raise StoreError(lacking(*_TO_LOAD) or self._client.describe(errors[name]))
        self._saves_refused = lacking(*_TO_SAVE)
        unordered = lacking(*_TO_EVICT, *_OF_A_SERVER)
        self._eviction = None if unordered else Eviction(self._client, self._max_size)
        self._knows_memory = "INFO" not in missing
        if self._saves_refused:
            return [f"{self._saves_refused}, so nothing is saved"]
        refusal = "MSET" in errors and self._client.describe(errors["MSET"])
        notices = [
            (refusal, "{}. Loads work, and saves will when the server takes writes again"),
            (unordered, "{}, so only its own maxmemory evicts, which breaks prefixes"),
            (lacking(*_TO_LABEL), "{}, so `hpu-attn pool` cannot name this model"),
        ]
        return [text.format(cause) for cause, text in notices if cause]

    def ping(self) -> None:
        self._client.reconnect()
        self._client.touch_every_server()

    def holds(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        return held_groups(self._client, groups)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        replies = self._client.run(self._client.over("MGET", [(key,) for key in keys]))
        return [value for reply in replies for value in reply]

    def put(self, entries: Mapping[str, Data], stamps: Stamps) -> int:
        if self._saves_refused:
            raise StoreError(self._saves_refused)
        sizes = {key: len(data) for key, data in entries.items()}
        keys, evicted = self._make_room(sizes, stamps)
        pairs = [(key, memoryview(entries[key])) for key in keys]
        try:
            self._client.run(self._client.over("MSET", pairs))
        except StoreDownError as error:
            if "timeout" in str(error).lower():
                raise
            self._client.touch_every_server()
            raise StoreError(
                f"The server answers, but broke off a write of entries of {max(sizes.values())} "
                "bytes. Raise its proto-max-bulk-len and client-query-buffer-limit, or add "
                "layerwise=true to the URL"
            ) from None
        return evicted

    def promote(self, stamps: Stamps) -> int:
        if not self._eviction:
            return 0
        *_, highest = self._client.run([*stamping(stamps), ("ZRANGE", ORDER, -1, -1, "WITHSCORES")])
        return int(float(highest[1])) if highest else 0

    def label(self, labels: Mapping[str, bytes]) -> None:
        self._client.run([("HSET", _LABELS, *pair) for pair in labels.items()])

    def usage(self) -> Usage:
        return usage_of(self._client.infos(), self._max_size)

    def close(self) -> None:
        self._client.redis.close()

    def entry_keys(self) -> Iterator[str]:
        return self._client.keys()

    def listing(self) -> Iterator[Listed]:
        keys = filter(space_in, self.entry_keys())
        seen: set[str] = set()
        while found := dict.fromkeys(islice(keys, 512)):
            batch = [key for key in found if key not in seen]  # SCAN may give a key twice.
            seen.update(batch)
            sizes = self._client.run([("STRLEN", key) for key in batch])
            yield from map(Listed, batch, batch, sizes)

    def read(self, entries: Sequence[Listed]) -> list[bytes | None]:
        return self.get([entry.name for entry in entries])

    def remove(self, entries: Sequence[Listed]) -> None:
        keys = [entry.name for entry in entries]
        deletions = self._client.over("DEL", [(key,) for key in keys])
        self._client.run([*deletions, ("ZREM", ORDER, *keys)])

    def labels(self) -> dict[str, bytes]:
        [labels] = self._client.run([("HGETALL", _LABELS)])
        return {space.decode(errors="replace"): label for space, label in labels.items()}

    def unlabel(self, spaces: Sequence[str]) -> None:
        self._client.run([("HDEL", _LABELS, space) for space in spaces])

    def _make_room(self, sizes: dict[str, int], stamps: Stamps) -> tuple[list[str], int]:
        if self._eviction:
            return self._eviction.make_room(sizes, stamps)
        if self._knows_memory:
            infos = self._client.infos()
            cap = cap_of(infos, self._max_size)
            if cap and usage_of(infos, cap).size_bytes + sum(sizes.values()) > cap:
                raise StoreFullError(f"It holds its {cap} bytes of max_size, and cannot evict")
        return [*sizes], 0

    def _try_commands(self) -> dict[str, Exception]:
        tried = _TO_LOAD | _TO_SAVE | _TO_LABEL | _TO_EVICT
        commands = [(name, *arguments) for name, arguments in tried.items()]
        *answers, _ = self._client.attempt([*commands, ("DEL", _HASH)])
        replies: dict[str, Any] = dict(zip(tried, answers, strict=True))
        with self._client.errors():
            for name, arguments in _OF_A_SERVER.items():
                try:
                    self._client.redis.execute_command(name, *arguments)
                except redis.ResponseError as error:
                    replies[name] = error
        return {name: reply for name, reply in replies.items() if isinstance(reply, Exception)}


def _is_lasting(error: Exception) -> bool:
    """As against the refusals of a server that is full, is a replica, or has failed a snapshot."""
    unknown = ("unknown command", "unknown subcommand", "syntax error")
    return isinstance(error, NoPermissionError) or str(error).lower().startswith(unknown)
