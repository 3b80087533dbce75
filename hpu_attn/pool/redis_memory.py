"""What the INFO of Redis's servers says about their memory, and the pool's cap on them."""

import re
from typing import Any

from hpu_attn.pool.store import DEFAULT_CAP, Usage

Info = dict[str, Any]  # of one server
_FILL = 0.9  # of maxmemory. The rest is for the buffers of clients, and for writes that race.
_SHARE_OF_A_HOST = 0.5  # of its memory, where that is less than the default cap


def cap_of(infos: list[Info], max_size: int | None) -> int | None:
    """The cap that the pool keeps on its own entries. None leaves it to the servers' maxmemory."""
    if max_size or all(info.get("maxmemory") for info in infos):
        return max_size
    smallest_host = min(info.get("total_system_memory") or 2 * DEFAULT_CAP for info in infos)
    return min(DEFAULT_CAP, int(_SHARE_OF_A_HOST * smallest_host))


def usage_of(infos: list[Info], max_size: int | None) -> Usage:
    caps = [cap_of(infos, max_size)]
    if all(info.get("maxmemory") for info in infos):
        caps.append(sum(info["maxmemory"] for info in infos))
    return Usage(sum(info.get("used_memory", 0) for info in infos), min(filter(None, caps)))


def used(info: Info) -> int:
    return info.get("used_memory", 0) - info.get("mem_not_counted_for_evict", 0)


def above_its_share(info: Info) -> float:
    """The bytes by which a server with a maxmemory is fuller than we keep it."""
    return used(info) - _FILL * info["maxmemory"]


def all_keys(info: Info) -> int:
    return sum(database["keys"] for database in _databases(info))


def may_evict(info: Info) -> bool:
    """Whether it has a limit, and its owner lets keys go for it."""
    return bool(info.get("maxmemory")) and info.get("maxmemory_policy") != "noeviction"


def evicts_itself(info: Info) -> bool:
    """The volatile policies evict only keys that expire, which ours do not."""
    if info.get("maxmemory_policy", "").startswith("volatile"):
        return any(database.get("expires") for database in _databases(info))
    return True


def _databases(info: Info) -> list[dict[str, int]]:
    return [counts for name, counts in info.items() if re.fullmatch(r"db\d+", name)]
