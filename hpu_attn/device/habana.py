"""Finds, configures and loads Habana's runtime. Torch is not imported before `load`."""

import os
import signal
import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from hpu_attn.config.errors import InputError
from hpu_attn.device import recipe_cache

_RUNTIME = "habana_frameworks.torch"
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
            _check_build(needed=file.read_text().strip())


def configure() -> None:
    """Block SIGPIPE, and fill in the variables that the user left unset.

    The runtime reads them when it is loaded. After that they reach only the processes that this
    one starts, which must keep its mode.
    """
    block_sigpipe()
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
    else:
        _default("FUSER_ENABLE_MULTI_THREADED_INVOCATIONS", "1")  # It compiles in parallel.
    # Sharing swaps the class of every parameter, and vLLM's loaders need their own.
    _default("PT_HPU_WEIGHT_SHARING", "0")
    if not _is_set("PT_HPU_RECIPE_CACHE_CONFIG") and not _is_set("PT_RECIPE_CACHE_PATH"):
        os.environ.pop("PT_HPU_RECIPE_CACHE_CONFIG", None)  # The runtime aborts on an empty one.
        if config := recipe_cache.default_config():
            _default("PT_HPU_RECIPE_CACHE_CONFIG", config)


def load(set_defaults: bool = True) -> ModuleType:
    """`habana_frameworks.torch`. Loading it takes no card."""
    if _RUNTIME not in sys.modules:
        check_installation()
        if set_defaults:
            configure()
    else:  # Importing torch has loaded it.
        _check_torch()
        if set_defaults:
            block_sigpipe()
    try:
        return import_module(_RUNTIME)
    # It asserts what it needs of torch, and then loads libraries that were linked against it.
    except (AssertionError, AttributeError, ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f"habana_frameworks cannot be loaded with torch {version('torch')}: "
            f"{str(error).rstrip('.')}. {_WAY_OUT}"
        ) from error


def block_sigpipe() -> None:
    """In this thread, and in the threads and processes that it starts from now on.

    The runtime's handler takes the signal for a fatal error, so one write to a closed socket would
    lose the card. Blocked, the signal never arrives, and the write raises BrokenPipeError.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})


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


def _check_build(needed: str) -> None:
    """Make the two checks of torch's version that a build of the runtime makes as it is loaded."""
    installed = version("torch")
    if needed.split(".")[:2] != installed.split(".")[:2]:
        raise InputError(
            f"habana_frameworks was built for torch {needed}, but torch {installed} is "
            f"installed. {_WAY_OUT}"
        )
    is_habanas_fork = installed.partition("+")[2].startswith(("git", "hpu"))
    if os.environ.get("PT_HPU_LAZY_MODE") == "1" and not is_habanas_fork:
        raise InputError(
            f"PT_HPU_LAZY_MODE=1 needs Habana's fork of torch, but torch {installed} is the stock "
            "one. Use a Gaudi image that has the fork, or set PT_HPU_LAZY_MODE=0."
        )


def _is_set(name: str) -> bool:
    return bool(os.environ.get(name, "").strip())


def _default(name: str, value: str) -> None:
    if not _is_set(name):
        os.environ[name] = value
        defaulted.add(name)
