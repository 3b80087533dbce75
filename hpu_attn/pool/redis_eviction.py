"""Evicts from Redis by stamp, before the server would by its own order.

The server picks from a random sample, by a clock of whole seconds, and so leaves holes all over a
prefix. We keep the stamps in a sorted set, and hold the memory below `maxmemory` ourselves. A
cluster has one such set, because a prefix lies on all of its servers.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from math import ceil
from typing import Any

from hpu_attn.pool.keys import space_in
from hpu_attn.pool.redis_client import Command, RedisClient
from hpu_attn.pool.stamps import now
from hpu_attn.pool.store import Stamps

ORDER = "hpu_attn:order:1"  # The number is its format.
_FILL = 0.9  # of maxmemory. The rest is for the buffers of clients, and for writes that race.
_OUR_LEAST_SHARE = 0.5  # of a server's data. Below it, the server decides whose keys go.
_OWN_KEYS = 2  # that are not entries: the order and the labels
# These keep a write's cost from growing with the store.
_MOST_ROUNDS, _MOST_PER_ROUND, _MOST_SCANNED = 4, 1024, 512

Info = dict[str, Any]


def stamping(stamps: Stamps) -> list[Command]:
    pairs = [x for key, stamp in stamps.items() for x in (stamp, key)]
    return [("ZADD", ORDER, "GT", *pairs)] if pairs else []


class Eviction:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._scan: Iterator[str] = iter(())
        self._floor = 0  # the highest stamp that this process has evicted

    def make_room(self, sizes: Mapping[str, int], stamps: Stamps) -> tuple[list[str], int]:
        """Returns the keys that are still worth writing, and how many entries were evicted.

        The new entries are stamped first. So a prefix that is too long for the store loses its
        tail, which has yet to be written, and not its head.
        """
        client, size, coming = self._client, sum(sizes.values()) / len(sizes), len(sizes)
        sizes = {key: own for key, own in sizes.items() if stamps[key] >= self._floor}
        evicted = coming - len(sizes)
        *_, known = client.run([*stamping({key: stamps[key] for key in sizes}), ("ZCARD", ORDER)])
        if not known:  # The store was emptied, and the clocks may no longer know of that stamp.
            self._floor = 0
        infos = client.infos()
        if self._excess(infos, sizes) <= 0:
            return [*sizes], evicted
        keys, known = sum(map(client.key_count, infos)), known - len(sizes)
        if keys > known + _OWN_KEYS:
            known += self._adopt()
        data = sum(info.get("used_memory_dataset", 0) for info in infos)
        if keys > known + _OWN_KEYS and known * size < _OUR_LEAST_SHARE * data:
            return [*sizes], evicted
        size = max(size, data / keys) if keys else size
        for _ in range(_MOST_ROUNDS):
            count = min(ceil(self._excess(infos, sizes) / size), _MOST_PER_ROUND)
            if count <= 0:
                break
            with client.errors():
                victims = {key.decode(): x for key, x in client.redis.zpopmin(ORDER, count)}
            self._floor = int(max([self._floor, *victims.values()]))
            unwritten = [sizes.pop(key) for key in victims if key in sizes]
            removed = sum(client.run(client.over("DEL", [(key,) for key in victims])))
            evicted += min(removed + len(unwritten), len(victims))
            infos = client.infos()
        return [*sizes], evicted

    def _excess(self, infos: list[Info], sizes: Mapping[str, int]) -> float:
        """The bytes that must go from all servers together, for the fullest to have room."""
        coming = 1.25 * sum(sizes.values())  # The allocator rounds up.
        return max(
            (
                coming + len(infos) * (_used(info) - _FILL * info["maxmemory"])
                for info in infos
                if info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction"
            ),
            default=0,
        )

    def _adopt(self) -> int:
        """Stamp a few of the entries that have none, as the first release writes them."""
        client, scanned = self._client, [*islice(self._scan, _MOST_SCANNED)]
        if not scanned:
            self._scan = client.keys()
            scanned = [*islice(self._scan, _MOST_SCANNED)]
        if not (keys := [*filter(space_in, scanned)]):
            return 0
        [scores] = client.run([("ZMSCORE", ORDER, *keys)])
        keys = [key for key, score in zip(keys, scores, strict=True) if score is None]
        idle = client.attempt([("OBJECT IDLETIME", key) for key in keys])
        # They are whole seconds, rounded down. A server that counts uses knows none.
        seconds, latest = [x if isinstance(x, int) else 0 for x in idle], now()
        client.run(
            stamping({x: latest - (n + 1) * 10**6 for x, n in zip(keys, seconds, strict=True)})
        )
        return len(keys)


def _used(info: Info) -> int:
    return info["used_memory"] - info.get("mem_not_counted_for_evict", 0)
