"""The ways in which we patch vLLM. Each fails by name if its target is missing."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method or function. `wrapper` gets the original, and then its arguments."""
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))


def precede(owner: object, name: str, first: Callable[..., None]) -> None:
    """Have `first` called before a method, with the same arguments."""

    def both(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return method(*args, **kwargs)

    wrap(owner, name, both)
