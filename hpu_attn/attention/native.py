"""Loads the C++ library that `setup.py` builds, in the fastest build that this CPU runs.

It holds the fused kernel and the loops of grouped cache writes. Its source is in kernels/csrc.
"""

import ctypes
from functools import cache
from importlib.util import find_spec

import torch  # First, so that the library shares torch's OpenMP threads.

from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings

# The codes of `Dtype` in csrc/simd.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3}

# The argument types of the C functions in csrc/baseline.cpp.
_POINTER: list[type] = [ctypes.c_void_p]
_INT: list[type] = [ctypes.c_int64]
_FLOAT: list[type] = [ctypes.c_float]
_ATTENTION = 8 * _POINTER + 7 * _INT + 3 * _FLOAT + 2 * _INT  # PARAMETERS there
_SIGNATURES = {
    "decode": _ATTENTION + 5 * _POINTER + 5 * _INT,
    "prefill": _ATTENTION + 3 * _POINTER + 2 * _INT,
    "find_groups": 4 * _POINTER + 3 * _INT,
    "copy_groups": 5 * _POINTER + 5 * _INT,
    "multiply_adds": _POINTER + _FLOAT + 2 * _INT,
}
MISSING = "the fused kernel was not built; install a C++ compiler and reinstall hpu_attn"


@cache
def _load(name: str) -> ctypes.CDLL | None:
    spec = find_spec(f"{__package__}.kernels.csrc.{name}")
    if not (spec and spec.origin):
        return None
    loaded = ctypes.CDLL(spec.origin)
    for function, types in _SIGNATURES.items():
        getattr(loaded, function).argtypes = types
    return loaded


def library() -> ctypes.CDLL | None:
    """Return the build that every CPU runs, or None if the install had no compiler."""
    return _load("baseline")


def runnable_builds() -> list[str]:
    """List the builds that were compiled and that this CPU runs, the fastest first."""
    baseline = library()
    if baseline is None:
        return []
    wider = ("amx", "avx512_bf16", "avx512", "avx2")
    supported = [name for name in wider if getattr(baseline, f"supports_{name}")()]
    compiled = [name for name in supported if _load(name) is not None]
    return [*compiled, "baseline"]


def build() -> str | None:
    """Name the build that HPU_ATTN_CPU_BUILD asks for, or else the fastest, if there is any."""
    asked = Settings.from_env().cpu_build
    runnable = runnable_builds()
    if asked is None:
        return next(iter(runnable), None)
    if asked not in runnable:
        cause = "it was not compiled" if _load(asked) is None else "this CPU lacks its instructions"
        advice = f"Use {' or '.join(runnable)}" if runnable else MISSING.capitalize()
        raise InputError(f"HPU_ATTN_CPU_BUILD={asked} cannot run: {cause}. {advice}.")
    return asked


def call(function: str, *arguments: object, build: str = "baseline") -> bool:
    """Call a build of the library and say if it succeeded. Tensors go as addresses."""
    converted = [arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in arguments]
    return bool(getattr(_load(build), function)(*converted))


def multiply_adds(count: int, threads: int, build: str) -> float:
    """Do `count` float32 multiply-adds in registers, the floor of arithmetic, and count them."""
    done = ctypes.c_float()
    call("multiply_adds", ctypes.byref(done), 1.0, count, threads, build=build)
    return done.value
