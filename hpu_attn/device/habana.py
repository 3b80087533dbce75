"""Finds, configures and loads Habana's runtime. Torch is not imported before `load`."""

import logging
import os
import socket
import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from hpu_attn.errors import InputError

_RUNTIME = "habana_frameworks.torch"
_RECIPE_CACHE_MB = 8192
_MOUNTS = Path("/proc/self/mounts")
# With these options of NFS, Lustre and SMB, a file lock does not reach the other hosts.
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "noflock", "nobrl"}
_OLDEST_TORCH = (2, 11)
_WAY_OUT = (
    "Use Intel's Gaudi image or installer and the torch that it ships, or use the cpu device."
)

# The variables that `configure` filled in, as opposed to those that the user set.
defaulted: set[str] = set()


def is_installed() -> bool:
    return bool(sys.modules.get("habana_frameworks") or find_spec("habana_frameworks"))


def check_installation() -> None:
    """Torch may load the runtime while it is being imported, and then fails obscurely."""
    spec = find_spec("habana_frameworks")
    if spec is None:
        raise InputError(f"The hpu device needs habana_frameworks, which is missing. {_WAY_OUT}")
    _check_torch()
    for folder in spec.submodule_search_locations or ():
        if (file := Path(folder, "torch", "required_version.txt")).is_file():
            needed, installed = file.read_text().strip(), version("torch")
            if needed.split(".")[:2] != installed.split(".")[:2]:
                raise InputError(
                    f"habana_frameworks was built for torch {needed}, but torch {installed} is "
                    f"installed. {_WAY_OUT}"
                )


def configure() -> None:
    """Fill in the variables that the user left unset.

    The runtime reads them when it is loaded. After that they reach only the processes that this
    one starts, which must keep its mode.
    """
    loaded = sys.modules.get(_RUNTIME)
    _default("PT_HPU_LAZY_MODE", "1" if loaded and loaded.utils.internal.is_lazy() else "0")
    mode = os.environ["PT_HPU_LAZY_MODE"]
    if mode not in ("0", "1"):
        raise InputError(
            f"PT_HPU_LAZY_MODE={mode!r} is not understood. "
            "Use 0 for torch.compile or 1 for HPU graphs."
        )
    if mode == "1":
        _default("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")  # Graphs cannot hold them otherwise.
    # Sharing swaps the class of every parameter, and vLLM's loaders need their own.
    _default("PT_HPU_WEIGHT_SHARING", "0")
    if not _is_set("PT_HPU_RECIPE_CACHE_CONFIG") and not _is_set("PT_RECIPE_CACHE_PATH"):
        os.environ.pop("PT_HPU_RECIPE_CACHE_CONFIG", None)  # The runtime aborts on an empty one.
        if folder := _recipe_folder():
            _default("PT_HPU_RECIPE_CACHE_CONFIG", f"{folder},false,{_RECIPE_CACHE_MB}")


def load(set_defaults: bool = True) -> ModuleType:
    """`habana_frameworks.torch`. Loading it takes no card."""
    if _RUNTIME not in sys.modules:
        check_installation()
        if set_defaults:
            configure()
    else:
        _check_torch()
    try:
        return import_module(_RUNTIME)
    # It asserts what it needs of torch, and then loads libraries that were linked against it.
    except (AssertionError, AttributeError, ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f"habana_frameworks cannot be loaded with torch {version('torch')}: "
            f"{str(error).rstrip('.')}. {_WAY_OUT}"
        ) from error


def separate_recipe_cache(rank: int) -> None:
    """Give this rank a folder of its own within the recipe cache, before it takes its card.

    The runtime reads the variable when the card is taken. Ranks in one folder rely on file locks,
    which a network file system may lack, and each would clear it at start if asked to.
    """
    for name in ("PT_HPU_RECIPE_CACHE_CONFIG", "PT_RECIPE_CACHE_PATH"):
        folder, comma, options = os.environ.get(name, "").partition(",")
        if folder.strip():  # An empty folder turns the cache off.
            os.environ[name] = os.path.join(folder, f"rank{rank}") + comma + options


def card_count() -> int:
    """How many cards this process may choose from. Asking takes none of them."""
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    return len(listed.split(",")) if listed else load().hpu.device_count()


def _check_torch() -> None:
    installed = version("torch")
    if tuple(map(int, installed.split(".")[:2])) < _OLDEST_TORCH:
        raise InputError(
            f"torch {installed} is too old: hpu_attn needs 2.11 or later. Use Gaudi software "
            "1.24.1 or later, and the torch that it ships (1.24.0 has torch 2.10)."
        )


def _is_set(name: str) -> bool:
    return bool(os.environ.get(name, "").strip())


def _default(name: str, value: str) -> None:
    if not _is_set(name):
        os.environ[name] = value
        defaulted.add(name)


def _recipe_folder() -> str | None:
    """One folder serves all releases, since the runtime puts its version in each file's name."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(home, "hpu_attn", "recipes")
    if _locks_are_local(folder):  # Another host could read a recipe that is half written.
        folder = os.path.join(folder, socket.gethostname())
    try:
        os.makedirs(folder, exist_ok=True)
        if "," not in folder and os.access(folder, os.W_OK):
            return folder
        cause = "it is read-only or has a comma in its name"
    except OSError as error:
        cause = str(error.strerror)
    logging.getLogger(__name__).warning(
        "Compiled recipes cannot be kept in %s (%s), so every start compiles anew. "
        "Set PT_HPU_RECIPE_CACHE_CONFIG=<folder>,false,<MB>.",
        folder,
        cause,
    )
    return None


def _locks_are_local(folder: str) -> bool:
    """Whether it is on a network file system whose locks hold only within each host."""
    path = Path(folder).resolve()
    lines = _MOUNTS.read_text(errors="replace").splitlines() if _MOUNTS.exists() else []
    options_by_mount = {}
    for line in lines:
        _, mount, _, options, *_ = line.split(" ")
        options_by_mount[Path(mount.replace("\\040", " "))] = options.split(",")
    for parent in (path, *path.parents):
        if parent in options_by_mount:
            return not _LOCAL_LOCKS.isdisjoint(options_by_mount[parent])
    return False
