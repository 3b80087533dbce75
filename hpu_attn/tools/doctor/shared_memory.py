"""Whether vLLM's worker processes have room for the queues through which they talk."""

import shutil

FOLDER = "/dev/shm"
_NEEDED_MIB = 240  # A worker's queue of replies is 10 chunks of 24 MiB.


def check_shared_memory() -> tuple[bool, str]:
    """Returns whether enough is free for several ranks, and a sentence that says how much is."""
    try:
        free = shutil.disk_usage(FOLDER).free / 2**20
    except FileNotFoundError:
        free = 0
    if free > _NEEDED_MIB:
        return True, f"{FOLDER} has {free:,.0f} MiB free"
    return False, (
        f"{FOLDER} has {free:.0f} MiB free, but tensor and pipeline parallelism need more than "
        f"{_NEEDED_MIB} MiB of shared memory. Start the container with --ipc=host or --shm-size=4g."
    )
