"""A store in Redis or Valkey. The server's maxmemory settings are its cap and its eviction."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import redis

from hpu_attn.errors import InputError
from hpu_attn.pool.address import Address
from hpu_attn.pool.store import Data, StoreDownError, StoreError


class RedisStore:
    def __init__(self, address: Address) -> None:
        self._secrets = address.secrets
        try:
            self._client: Any = redis.Redis.from_url(
                address.redis_url,
                socket_timeout=address.timeout,
                socket_connect_timeout=address.timeout,
                socket_read_size=2**20,
                protocol=2,  # Every server speaks it, and none can push anything through it.
            )
        except ValueError as error:
            raise InputError(f"The KV pool {address.name}: {self._describe(error)}.") from None

    def ping(self) -> None:
        with self._as_store_error():
            self._client.ping()

    def holds(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for group in groups:
            pipeline.touch(*group)  # It counts as EXISTS does, and also keeps the keys recent.
        with self._as_store_error():
            counts = pipeline.execute()
        return [count == len(group) for count, group in zip(counts, groups, strict=True)]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._as_store_error():
            return self._client.mget(keys)

    def put(self, entries: Mapping[str, Data]) -> None:
        with self._as_store_error():
            self._client.mset({key: memoryview(data) for key, data in entries.items()})

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _as_store_error(self) -> Iterator[None]:
        # The cause is dropped, since a traceback would print it with its secrets.
        try:
            yield
        except redis.ResponseError as error:
            raise StoreError(self._describe(error)) from None
        except (redis.RedisError, OSError, ValueError) as error:
            raise StoreDownError(self._describe(error)) from None

    def _describe(self, error: Exception) -> str:
        text = str(error).rstrip(".")
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text
