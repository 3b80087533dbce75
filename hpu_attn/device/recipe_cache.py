"""Chooses the folder in which Habana's runtime keeps compiled recipes.

Owners of cards report that recipes of other buckets can load as valid, and crash the engine. So
within the default folder, each thing that is served has a subfolder.
"""

import fcntl
import logging
import os
import re
import shutil
import socket
from contextlib import suppress
from pathlib import Path

_CONFIG = "PT_HPU_RECIPE_CACHE_CONFIG"
_LIMIT_MB = 8192  # for each rank, and for all the subfolders that are not in use
_MOUNTS = Path("/proc/self/mounts")
# With these options of NFS, Lustre and SMB, a file lock does not reach the other hosts.
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "noflock", "nobrl"}
_SUBFOLDER = re.compile(r"served-\w+")
_LOCK = "in_use"  # A subfolder's users hold this file's lock, and its date is that of the last use.

logger = logging.getLogger(__name__)


def default_config() -> str | None:
    """A value for PT_HPU_RECIPE_CACHE_CONFIG, unless the default folder cannot be used."""
    folder = _default_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if "," not in str(folder) and os.access(folder, os.W_OK):
            return f"{folder},false,{_LIMIT_MB}"
        cause = "it is read-only or has a comma in its name"
    except OSError as error:
        cause = str(error.strerror)
    logger.warning(
        "Compiled recipes cannot be kept in %s (%s), so every start compiles anew. "
        "Set PT_HPU_RECIPE_CACHE_CONFIG=<folder>,false,<MB>.",
        folder,
        cause,
    )
    return None


def use_folder(served: str | None = None, rank: int | None = None) -> None:
    """Point the runtime at this process's folder. It reads the variable when the card is taken.

    `served` is a digest of the model and its buckets. A folder that the user names is not divided
    by it. Each of several ranks gets its own folder: ranks in one would rely on file locks, which
    a network file system may lack, and each would clear it at start if asked to.
    """
    for name in (_CONFIG, "PT_RECIPE_CACHE_PATH"):
        folder, comma, options = os.environ.get(name, "").partition(",")
        if not folder.strip():  # An empty folder turns the cache off.
            continue
        if served and _is_default(Path(folder)):
            subfolder = _default_folder() / f"served-{served}"
            _hold(subfolder)
            _remove_least_recently_used(subfolder.parent)
            folder = str(subfolder)
        if rank is not None:
            folder = os.path.join(folder, f"rank{rank}")
        os.environ[name] = folder + comma + options


def _default_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "hpu_attn", "recipes")
    # Another host could read a recipe that is half written.
    return folder / socket.gethostname() if _locks_are_local(folder) else folder


def _is_default(folder: Path) -> bool:
    """A worker inherits the variable, which may name the subfolder of an earlier engine."""
    if _SUBFOLDER.fullmatch(folder.name):
        folder = folder.parent
    return folder == _default_folder()


def _hold(subfolder: Path) -> None:
    """Make the subfolder, and keep others from removing it for as long as this process lives."""
    while True:
        subfolder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            lock = os.open(subfolder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            with suppress(OSError):  # Where there are no locks, nobody gets the one to remove it.
                fcntl.flock(lock, fcntl.LOCK_SH)
            os.utime(subfolder / _LOCK)  # It is missing if the subfolder was removed meanwhile.
            return


def _remove_least_recently_used(folder: Path) -> None:
    """Bring the subfolders that are not in use within the limit. The runtime bounds the others."""
    last_uses = {}
    for subfolder in folder.iterdir():
        if _SUBFOLDER.fullmatch(subfolder.name):
            with suppress(OSError):
                last_uses[subfolder] = (subfolder / _LOCK).stat().st_mtime
    room = _LIMIT_MB * 2**20
    for subfolder in sorted(last_uses, key=last_uses.__getitem__, reverse=True):
        # It fails for one that is in use, or that another process is weighing or removing.
        with suppress(OSError), open(subfolder / _LOCK, "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            size = sum(file.stat().st_size for file in subfolder.rglob("*") if file.is_file())
            if size <= room:
                room -= size
            else:
                shutil.rmtree(subfolder)


def _locks_are_local(folder: Path) -> bool:
    """Whether it is on a network file system whose locks hold only within each host."""
    path = folder.resolve()
    lines = _MOUNTS.read_text(errors="replace").splitlines() if _MOUNTS.exists() else []
    options_by_mount = {}
    for line in lines:
        _, mount, _, options, *_ = line.split(" ")
        options_by_mount[Path(mount.replace("\\040", " "))] = options.split(",")
    for parent in (path, *path.parents):
        if parent in options_by_mount:
            return not _LOCAL_LOCKS.isdisjoint(options_by_mount[parent])
    return False
