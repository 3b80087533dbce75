"""Evicts from Redis by stamp, before the server would by its own order.

The server picks from a random sample, by a clock of whole seconds, and so leaves holes all over a
prefix. We keep the stamps in a sorted set, and hold the memory below `maxmemory` ourselves. A
cluster has one such set, because a prefix lies on all of its servers.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from math import ceil

from hpu_attn.pool import redis_memory
from hpu_attn.pool.keys import space_in
from hpu_attn.pool.redis_client import Command, RedisClient
from hpu_attn.pool.redis_memory import Info
from hpu_attn.pool.stamps import now
from hpu_attn.pool.store import Stamps, StoreFullError

ORDER = "hpu_attn:order:1"  # The number is its format.
_ALLOCATED = 1.25  # bytes for each byte of a value, at most: the allocator rounds up
_OUR_LEAST_SHARE = 0.5  # of a server's data. Below it, the server decides whose keys go.
_OWN_KEYS = 2  # that are not entries: the order and the labels
# These keep a write's cost from growing with the store.
_MOST_ROUNDS = 4
_MOST_PER_ROUND = 1024
_MOST_SCANNED = 512


def stamping(stamps: Stamps) -> list[Command]:
    pairs = [part for key, stamp in stamps.items() for part in (stamp, key)]
    return [("ZADD", ORDER, "GT", *pairs)] if pairs else []


class Eviction:
    def __init__(self, client: RedisClient, max_size: int | None) -> None:
        self._client = client
        self._max_size = max_size
        self._scan: Iterator[str] = iter(())
        self._floor = 0  # the highest stamp that this process has evicted

    def make_room(self, sizes: Mapping[str, int], stamps: Stamps) -> tuple[list[str], int]:
        """Returns the keys that are still worth writing, and how many entries were evicted.

        The new entries are stamped first. So a prefix that is too long for the store loses its
        tail, which has yet to be written, and not its head.
        """
        mean_size = sum(sizes.values()) / len(sizes)
        evicted = 0
        try:
            coming, stamped = self._stamp(sizes, stamps)
        except StoreFullError:  # It refuses even the stamps, and still lets keys be removed.
            [stamped] = self._client.run([("ZCARD", ORDER)])
            evicted += self._evict({}, stamped, mean_size)
            coming, stamped = self._stamp(sizes, stamps)
        evicted += len(sizes) - len(coming)
        evicted += self._evict(coming, stamped - len(coming), mean_size)
        return [*coming], evicted

    def _stamp(self, sizes: Mapping[str, int], stamps: Stamps) -> tuple[dict[str, int], int]:
        """Returns the sizes of the entries above the floor, and how many stamps there are now."""
        coming = {key: size for key, size in sizes.items() if stamps[key] >= self._floor}
        commands = stamping({key: stamps[key] for key in coming})
        stamped = self._client.run([*commands, ("ZCARD", ORDER)])[-1]
        if not stamped:  # The store was emptied, and the clocks may no longer know of that stamp.
            self._floor = 0
        return coming, stamped

    def _evict(self, coming: dict[str, int], known: int, mean_size: float) -> int:
        """Evict until `coming` fits, which may lose keys too. `known` counts the other stamps."""
        client = self._client
        infos = client.infos()
        if self._excess(infos, coming, foreign_bytes=0) <= 0:
            return 0
        in_our_db = sum(map(client.key_count, infos))
        if in_our_db > known + _OWN_KEYS:
            known += self._adopt()
        known = min(known, in_our_db)  # The stamps stay of what the server has evicted.
        keys = sum(map(redis_memory.all_keys, infos))
        data = sum(info.get("used_memory_dataset", 0) for info in infos)
        foreign_bytes = 0.0
        if keys > min(known + _OWN_KEYS, in_our_db):
            foreign_bytes = max(data - known * mean_size, 0)
        elif keys:
            mean_size = max(mean_size, data / keys)
        is_ours = foreign_bytes <= (1 - _OUR_LEAST_SHARE) * data
        evicted = 0
        for _ in range(_MOST_ROUNDS):
            excess = self._excess(infos, coming, foreign_bytes, is_ours)
            if excess <= 0:
                break
            evicted += self._pop(min(ceil(excess / mean_size), _MOST_PER_ROUND), coming)
            infos = client.infos()
        return evicted

    def _excess(
        self,
        infos: list[Info],
        coming: Mapping[str, int],
        foreign_bytes: float,
        is_ours: bool = True,
    ) -> float:
        """The bytes that must go. A server that is mostly another's is left to make room itself."""
        needed = _ALLOCATED * sum(coming.values())
        excesses = [0.0]
        if cap := redis_memory.cap_of(infos, self._max_size):
            excesses.append(needed + sum(map(redis_memory.used, infos)) - foreign_bytes - cap)
        for info in infos:
            if redis_memory.may_evict(info) and (is_ours or not redis_memory.evicts_itself(info)):
                # Entries lie evenly on all servers, so all must give what the fullest must.
                excesses.append(needed + len(infos) * redis_memory.above_its_share(info))
        return max(excesses)

    def _pop(self, count: int, coming: dict[str, int]) -> int:
        """Evict the lowest entries, be they in the store or `coming`."""
        client = self._client
        with client.errors():
            victims = {key.decode(): stamp for key, stamp in client.redis.zpopmin(ORDER, count)}
        self._floor = int(max([self._floor, *victims.values()]))
        unwritten = [coming.pop(key) for key in victims if key in coming]
        removed = sum(client.run(client.over("DEL", [(key,) for key in victims])))
        return min(removed + len(unwritten), len(victims))

    def _adopt(self) -> int:
        """Stamp a few of the entries that have none, so that they can be evicted too."""
        client = self._client
        scanned = [*islice(self._scan, _MOST_SCANNED)]
        if not scanned:
            self._scan = client.keys()
            scanned = [*islice(self._scan, _MOST_SCANNED)]
        if not (keys := [*filter(space_in, scanned)]):
            return 0
        [scores] = client.run([("ZMSCORE", ORDER, *keys)])
        keys = [key for key, score in zip(keys, scores, strict=True) if score is None]
        replies = client.attempt([("OBJECT IDLETIME", key) for key in keys])
        latest = now()
        stamps = {}
        for key, reply in zip(keys, replies, strict=True):
            # They are whole seconds, rounded down. A server that counts uses knows none.
            idle_seconds = reply if isinstance(reply, int) else 0
            stamps[key] = latest - (idle_seconds + 1) * 10**6
        client.run(stamping(stamps))
        return len(keys)
