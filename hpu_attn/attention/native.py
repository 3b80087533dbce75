"""Loads the C++ library that `setup.py` builds, in the fastest build that this CPU runs."""

import ctypes
from functools import cache
from importlib.util import find_spec

import torch  # First, so that the library shares torch's OpenMP threads.

from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings

# The codes of `Dtype` in csrc/simd.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3}
_POINTER, _INT, _FLOAT = [ctypes.c_void_p], [ctypes.c_int64], [ctypes.c_float]
_ATTENTION = [*_POINTER * 8, *_INT * 7, *_FLOAT * 3, *_INT * 2]  # PARAMETERS in csrc/baseline.cpp
_SIGNATURES = {
    "decode": [*_ATTENTION, *_POINTER * 5, *_INT * 5],
    "prefill": [*_ATTENTION, *_POINTER * 3, *_INT * 2],
    "find_groups": [*_POINTER * 4, *_INT * 3],
    "copy_groups": [*_POINTER * 5, *_INT * 5],
    "multiply_adds": [*_POINTER, *_FLOAT, *_INT * 2],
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
    """The build that every CPU runs, or None where the package was installed without a compiler."""
    return _load("baseline")


def runnable_builds() -> list[str]:
    """Those that were compiled and that this CPU runs, the fastest first."""
    if (baseline := library()) is None:
        return []
    wider = ("amx", "avx512_bf16", "avx512", "avx2")
    supported = [name for name in wider if getattr(baseline, f"supports_{name}")()]
    return [*filter(_load, supported), "baseline"]


def build() -> str | None:
    """The build that HPU_ATTN_CPU_BUILD asks for, or else the fastest. None if there is none."""
    asked, runnable = Settings.from_env().cpu_build, runnable_builds()
    if asked is None:
        return next(iter(runnable), None)
    if asked not in runnable:
        cause = "it was not compiled" if _load(asked) is None else "this CPU lacks its instructions"
        advice = f"Use {' or '.join(runnable)}" if runnable else MISSING.capitalize()
        raise InputError(f"HPU_ATTN_CPU_BUILD={asked} cannot run: {cause}. {advice}.")
    return asked


def call(function: str, *arguments: object, build: str = "baseline") -> bool:
    """Call a build of the library and say if it succeeded. Tensors go as addresses."""
    converted = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in arguments]
    return bool(getattr(_load(build), function)(*converted))


def multiply_adds(count: int, threads: int, build: str) -> float:
    """Do `count` float32 multiply-adds in registers, the floor of arithmetic, and count them."""
    done = ctypes.c_float()
    call("multiply_adds", ctypes.byref(done), 1.0, count, threads, build=build)
    return done.value
