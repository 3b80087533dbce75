"""Keeps torch's threads on the host within a container's CPU quota."""

import math
import os
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")


def keep_within_quota() -> None:
    """Torch starts a thread for each of the host's cores, unless OMP_NUM_THREADS is set.

    Under a smaller quota each operator then waits for the next period. Owners of cards measured 77
    minutes to load an FP8 model with 160 threads on 32 CPUs, and 49 seconds with 32 threads.
    """
    cpus = _quota()
    if cpus and cpus < torch.get_num_threads() and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cpus)


def _quota() -> int | None:
    """In CPUs. Version 2 of cgroups writes "max" where there is none, and version 1 writes -1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
        except OSError:
            continue
        return math.ceil(int(quota) / int(period)) if quota.isdecimal() else None
    return None
