"""Loads the C++ library that `setup.py` builds from csrc/, in the fastest build that this CPU runs.

It holds the CPU's fused attention, its cache writes, and the layers around attention.
"""

import ctypes
from functools import cache
from importlib.util import find_spec
from struct import Struct

import torch  # First, so that the library shares torch's OpenMP threads.

from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings
from hpu_attn.native.builds import builds_for_this_cpu

# The codes of `Dtype` in csrc/simd.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3}

# Each C function takes one struct. ctypes would need longer to convert so many arguments one by one
# than a small decode takes.
_PROBLEM = "8P 6q 3f q ? 0q "  # "0q" pads a struct to a multiple of eight bytes.
_ROWS = "P q ? 0q "
_ARGUMENTS = {
    "decode": Struct(_PROBLEM + "5P 5q q"),
    "prefill": Struct(_PROBLEM + "3P 2q q"),
    "store_tokens": Struct("Pq Pq 3P 5q"),
    "find_groups": Struct("3Pq P 2q"),
    "copy_groups": Struct("3Pq 2P 4q"),
    "linear": Struct(3 * _ROWS + "P? 4q"),
    "rms_norm": Struct(5 * _ROWS + "f 3q"),
    "rotate": Struct(3 * _ROWS + "P 6q ? 0q"),
    "silu_and_multiply": Struct(2 * _ROWS + "3q"),
    "multiply_adds": Struct("P f 2q"),
}
MISSING = "the fused kernel was not built; install a C++ compiler and reinstall hpu_attn"


@cache
def _load(name: str) -> ctypes.CDLL | None:
    spec = find_spec(f"{__package__}.csrc.{name}")
    return ctypes.CDLL(spec.origin) if spec and spec.origin else None


@cache
def library() -> ctypes.CDLL | None:
    """Return the fastest build, or None if the install had no compiler."""
    runnable = runnable_builds()
    return _load(runnable[0]) if runnable else None


def runnable_builds() -> list[str]:
    """List the builds that were compiled and that this CPU runs, the fastest first."""
    loaded = {name: _load(name) for name in builds_for_this_cpu()}
    return [name for name, own in loaded.items() if own and own.is_permitted()]


def build() -> str | None:
    """Name the build that HPU_ATTN_CPU_BUILD asks for, or else the fastest, if there is any."""
    asked = Settings.from_env().cpu_build
    runnable = runnable_builds() if library() else []
    if asked is None:
        return next(iter(runnable), None)
    if asked not in runnable:
        is_uncompiled = asked in builds_for_this_cpu() and _load(asked) is None
        cause = "it was not compiled" if is_uncompiled else "this CPU lacks its instructions"
        advice = f"Use {' or '.join(runnable)}" if runnable else MISSING.capitalize()
        raise InputError(f"HPU_ATTN_CPU_BUILD={asked} cannot run: {cause}. {advice}.")
    return asked


def call(function: str, *arguments: float, build: str | None = None) -> bool:
    """Call a build of the library, by default the fastest, and say if it succeeded.

    The arguments are the fields of the function's struct in csrc/baseline.cpp, in order.
    """
    loaded = _load(build) if build else library()
    return bool(getattr(loaded, function)(_ARGUMENTS[function].pack(*arguments)))


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def multiply_adds(count: int, threads: int, build: str) -> float:
    """Do `count` float32 multiply-adds in registers, the floor of arithmetic, and count them."""
    done = ctypes.c_float()
    call("multiply_adds", ctypes.addressof(done), 1.0, count, threads, build=build)
    return done.value
