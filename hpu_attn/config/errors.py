"""The package's errors, and the checks of plain values that raise them."""

import math
from collections.abc import Collection
from contextlib import suppress
from difflib import get_close_matches
from numbers import Integral, Real


class InputError(ValueError):
    """An argument, setting or file that cannot be used. Nothing was changed."""


class CompilationError(RuntimeError):
    """A shape had to be compiled after warm-up, which VLLM_FULL_WARMUP forbids."""


def advice_on_name(name: str, known: Collection[str]) -> str:
    """A sentence that offers the closest known name, or all of them if none is close."""
    close = get_close_matches(name.lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Use any of {', '.join(known)}."


def positive_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name}={value!r} must be a whole number of at least 1.")
    return int(value)


def finite_float(name: str, value: object) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):  # An int can be too large for a float.
            if math.isfinite(value):
                return float(value)
    raise InputError(f"{name}={value!r:.60} must be a finite number.")


def positive_float(name: str, value: object) -> float:
    number = finite_float(name, value)
    if number <= 0:
        raise InputError(f"{name}={value!r} must be above 0.")
    return number
