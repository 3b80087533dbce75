"""What Linux says of the host's processor."""

import os
import platform
import re
from functools import cache
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE)
    return found[1] if found else platform.processor() or platform.machine()


def l2_bytes() -> int | None:
    """Of one core's L2 cache. None where Linux does not say."""
    return min((size for level, _, size in _caches() if level == 2), default=None)


def last_level_bytes() -> int | None:
    """Of the last-level caches of all this process's cores. None where Linux does not say."""
    last = max((level for level, _, _ in _caches()), default=0)
    return sum(size for level, _, size in _caches() if level == last) or None


@cache
def _caches() -> set[tuple[int, str, int]]:
    """Each cache's level, the cores that share it, and its bytes."""
    found = set()
    for cpu in os.sched_getaffinity(0):
        for file in _CPUS.glob(f"cpu{cpu}/cache/index*/size"):
            level, cores = (file.with_name(x).read_text() for x in ("level", "shared_cpu_list"))
            found.add((int(level), cores, 1024 * int(file.read_text().strip().rstrip("K"))))
    return found
