"""One Redis server or a cluster of them, behind the same few calls."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partialmethod
from itertools import chain
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.crc import key_slot
from redis.exceptions import ClusterDownError, OutOfMemoryError, RedisClusterException
from redis.retry import Retry

from hpu_attn.config.errors import InputError
from hpu_attn.pool.address import Address
from hpu_attn.pool.store import StoreDownError, StoreError, StoreFullError

Command = tuple[Any, ...]
PROBE = "hpu_attn:probe"  # a key for commands that are only tried
_SECONDS_BETWEEN_RECONNECTS = 1.0


class RedisClient:
    def __init__(self, address: Address) -> None:
        self._secrets = address.secrets
        try:
            options = parse_url(address.redis_url)
        except ValueError as error:
            raise InputError(f"The KV pool {address.name}: {self.describe(error)}.") from None
        tls = {name: options.pop(name) for name in [*options] if name.startswith("ssl_")}
        if options.get("connection_class"):
            options["connection_class"] = _tls_connection(tls)
        self._options = options | {
            "socket_timeout": address.timeout,
            "socket_connect_timeout": address.timeout,
            "socket_read_size": 2**20,
            "protocol": 2,  # Every server speaks it, and none can push anything through it.
        }
        self._database = self._options.pop("db", 0)  # A cluster's client does not take even 0.
        self.is_cluster = False
        self.redis = self._new_client()
        self._may_reconnect_at = 0.0

    def find_cluster(self) -> None:
        """Only a cluster refuses keys of two slots in one command. That needs no permission."""
        with self.errors():
            try:
                self.redis.touch(PROBE, f"{PROBE}:other")
            except redis.ResponseError as error:
                self.is_cluster = "same slot" in str(error) or "cluster mode" in str(error)
            if self.is_cluster and self._database:
                raise StoreError(f"On a cluster the pool uses only db 0, not {self._database}")
            if self.is_cluster:
                self.redis.close()
                self.redis = self._new_client()

    def reconnect(self) -> bool:
        """Start again from the URL, which may lead to other servers by now.

        Returns False if that was tried a moment ago, or if no cluster answers there. The known
        nodes then stay in use.
        """
        if time.monotonic() < self._may_reconnect_at:
            return False
        self._may_reconnect_at = time.monotonic() + _SECONDS_BETWEEN_RECONNECTS
        with suppress(StoreError), self.errors():
            earlier = self.redis
            self.redis = self._new_client()
            _close_idle_sockets(earlier)  # Other threads may be in the midst of a call.
            return True
        return False

    def touch_every_server(self) -> None:
        """After a failed snapshot a server refuses PING, and still serves loads."""
        keys = [PROBE]
        if self.is_cluster:
            with self.errors():
                keys = _key_of_each_node(self.redis)
        self.run([("TOUCH", key) for key in keys])

    def over(self, name: str, arguments: Sequence[Command]) -> list[Command]:
        """A command for many keys, each first in its tuple. A cluster gets one for each key."""
        if self.is_cluster:
            return [(name, *of_a_key) for of_a_key in arguments]
        return [(name, *chain.from_iterable(arguments))] if arguments else []

    def attempt(self, commands: Sequence[Command]) -> list[Any]:
        """In one round trip to each server. A refusal stands in the place of its reply."""
        # Another thread may reconnect meanwhile. A client that nothing holds then closes all its
        # sockets, even the one that its pipeline is reading.
        client = self.redis
        with self.errors(), client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            return pipeline.execute(raise_on_error=False)

    def run(self, commands: Sequence[Command]) -> list[Any]:
        replies = self.attempt(commands)
        # A failover leaves our sockets open, to what has become a replica.
        if any(isinstance(reply, redis.ReadOnlyError) for reply in replies) and self.reconnect():
            replies = self.attempt(commands)
        with self.errors():
            for reply in replies:
                if isinstance(reply, Exception):
                    raise reply
        return replies

    def infos(self) -> list[dict[str, Any]]:
        """INFO of each server that takes writes."""
        with self.errors():
            if self.is_cluster:
                return [self.redis.info(target_nodes=node) for node in self.redis.get_primaries()]
            return [self.redis.info()]

    def key_count(self, info: dict[str, Any]) -> int:
        """In our db."""
        return info.get(f"db{self._database}", {}).get("keys", 0)

    def keys(self) -> Iterator[str]:
        """All of them, ours or not, so that a few steps are always a bounded amount of work."""
        with self.errors():
            for key in self.redis.scan_iter(count=512):
                yield key.decode(errors="replace")

    @contextmanager
    def errors(self) -> Iterator[None]:
        # The cause is dropped, since a traceback would print it with its secrets.
        try:
            yield
        except StoreError:
            raise
        except OutOfMemoryError as error:
            raise StoreFullError(self.describe(error)) from None
        except (redis.RedisError, RedisClusterException, OSError, ValueError) as error:
            refused = isinstance(error, redis.ResponseError)
            down = not refused or isinstance(error, ClusterDownError)
            raise (StoreDownError if down else StoreError)(self.describe(error)) from None

    def describe(self, error: Exception) -> str:
        text = str(error).rstrip(".")
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _new_client(self) -> Any:
        # With a URL, both clients hand the other options to their connections as they are.
        if not self.is_cluster:
            return redis.Redis.from_url("redis://", db=self._database, **self._options)
        # One retry follows a slot that has moved. The default spends seconds on a dead node.
        return redis.RedisCluster(url="redis://", retry=Retry(NoBackoff(), 1), **self._options)


def _key_of_each_node(cluster: Any) -> list[str]:
    slots = cluster.nodes_manager.slots_cache
    missing = {owners[0].name for owners in [*slots.values()]}
    keys = {}
    for number in range(2**18):  # These names reach every slot.
        key = f"{PROBE}:{number}"
        node = cluster.nodes_manager.get_node_from_slot(key_slot(key.encode())).name
        keys[node] = key
        missing.discard(node)
        if not missing:
            break
    return [*keys.values()]


def _close_idle_sockets(client: Any) -> None:
    servers = [client]
    if isinstance(client, redis.RedisCluster):
        servers = [node.redis_connection for node in client.get_nodes() if node.redis_connection]
    for server in servers:
        server.connection_pool.disconnect(inuse_connections=False)


def _tls_connection(options: dict[str, Any]) -> type:
    """redis-py 5 checks no host name by default, and its cluster client drops that option."""
    options = {"ssl_check_hostname": options.get("ssl_cert_reqs") != "none"} | options
    start = partialmethod(redis.SSLConnection.__init__, **options)
    return type("TlsConnection", (redis.SSLConnection,), {"__init__": start})
