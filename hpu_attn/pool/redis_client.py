"""One Redis server or a cluster of them, behind the same few calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

import redis
from redis.connection import parse_url
from redis.exceptions import ClusterDownError, RedisClusterException

from hpu_attn.errors import InputError
from hpu_attn.pool.address import Address
from hpu_attn.pool.store import StoreDownError, StoreError

Command = tuple[Any, ...]
PROBE = "hpu_attn:probe"  # a key for commands that are only tried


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
        # With a URL, both clients hand the other options to their connections as they are.
        self.redis: Any = redis.Redis.from_url("redis://", **self._options)
        self._is_cluster = False

    def find_cluster(self) -> None:
        """Only a cluster refuses keys of two slots in one command. That needs no permission."""
        with self.errors():
            try:
                self.redis.touch(PROBE, f"{PROBE}:other")
            except redis.ResponseError as error:
                if "same slot" in str(error):
                    self.redis.close()
                    self.redis = redis.RedisCluster(url="redis://", **self._options)
                    self._is_cluster = True

    def over(self, name: str, arguments: Sequence[Command]) -> list[Command]:
        """A command for many keys, each first in its tuple. A cluster gets one for each key."""
        if self._is_cluster:
            return [(name, *own) for own in arguments]
        return [(name, *(x for own in arguments for x in own))] if arguments else []

    def attempt(self, commands: Sequence[Command]) -> list[Any]:
        """In one round trip to each server. A refusal stands in the place of its reply."""
        with self.errors(), self.redis.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            return pipeline.execute(raise_on_error=False)

    def run(self, commands: Sequence[Command]) -> list[Any]:
        replies = self.attempt(commands)
        with self.errors():
            for reply in replies:
                if isinstance(reply, Exception):
                    raise reply
        return replies

    def infos(self) -> list[dict[str, Any]]:
        """INFO of each server that takes writes."""
        with self.errors():
            if self._is_cluster:
                return [self.redis.info(target_nodes=x) for x in self.redis.get_primaries()]
            return [self.redis.info()]

    def key_count(self, info: dict[str, Any]) -> int:
        return info.get(f"db{self._options.get('db', 0)}", {}).get("keys", 0)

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
        except (redis.RedisError, RedisClusterException, OSError, ValueError) as error:
            refused = isinstance(error, redis.ResponseError)
            down = not refused or isinstance(error, ClusterDownError)
            raise (StoreDownError if down else StoreError)(self.describe(error)) from None

    def describe(self, error: Exception) -> str:
        text = str(error).rstrip(".")
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def _tls_connection(options: dict[str, Any]) -> type:
    """redis-py 5 checks no host name by default, and its cluster client drops that option."""
    options = {"ssl_check_hostname": options.get("ssl_cert_reqs") != "none"} | options
    start = partialmethod(redis.SSLConnection.__init__, **options)
    return type("TlsConnection", (redis.SSLConnection,), {"__init__": start})
