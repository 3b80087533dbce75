"""The package's errors, and the checks of plain values that raise them."""

import math
from numbers import Integral, Real


class InputError(ValueError):
    """An argument, setting or file that cannot be used. Nothing was changed."""


class CompilationError(RuntimeError):
    """A shape had to be compiled after warm-up, which VLLM_FULL_WARMUP forbids."""


def positive_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name}={value!r} must be a whole number of at least 1.")
    return int(value)


def finite_float(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name}={value!r} must be a finite number.")
    return float(value)


def positive_float(name: str, value: object) -> float:
    number = finite_float(name, value)
    if number <= 0:
        raise InputError(f"{name}={value!r} must be above 0.")
    return number
