"""The only ways in which we patch or override vLLM.

Python lets anyone set an attribute that nothing reads, or define a method that nothing calls. So
each function here first checks its target, and raises a `PatchError` that names it.
"""

import inspect
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib.metadata import version
from importlib.util import find_spec
from inspect import Parameter
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

from hpu_attn.config.errors import InputError

_Class = TypeVar("_Class", bound=type)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class PatchError(InputError):
    """The installed vLLM is not as one of our patches or overrides expects."""


def require(holds: object, problem: str) -> None:
    """Raise a PatchError unless a condition on vLLM holds. `problem` names the target."""
    if not holds:
        raise PatchError(
            f"hpu_attn cannot adapt vLLM {version('vllm')}: {problem}. Install a tested version "
            "with scripts/install_vllm.sh."
        )


def replace(owner: object, name: str, value: object) -> None:
    """Set an attribute that exists. A function or class must take the parameters of the old one."""
    _check_replacement(owner, name, value)
    setattr(owner, name, value)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Like `replace`, until the context ends."""
    _check_replacement(owner, name, value)
    with patch.object(owner, name, value):
        yield


def add(owner: object, name: str, value: object) -> None:
    """Set an attribute of ours, under a name that vLLM does not use."""
    require(not hasattr(owner, name), f"{_title(owner, name)} exists, and would be hidden")
    setattr(owner, name, value)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method or function. `wrapper` gets the original, and then its arguments."""
    _check_stand_in(owner, name, _parameters(wrapper)[1:])
    is_classmethod = isinstance(inspect.getattr_static(owner, name), classmethod)
    original = getattr(owner, name).__func__ if is_classmethod else getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if is_classmethod else wrapped)


def precede(owner: object, name: str, first: Callable[..., None]) -> None:
    """Have `first` called before a method, with the same arguments."""

    def both(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return method(*args, **kwargs)

    _check_stand_in(owner, name, _parameters(first))
    wrap(owner, name, both)


def overrides(*, adds: Collection[str] = ()) -> Callable[[_Class], _Class]:
    """Decorate each class of ours that derives from one of vLLM's.

    Each of its methods and public attributes must override one of a base, with the same
    parameters. Only those named in `adds` are new, and no base may have them.
    """

    def check(kind: _Class) -> _Class:
        for name, value in vars(kind).items():
            if _is_checked(name, value):
                _check_member(kind, name, is_new=name in adds)
        return kind

    return check


def filter_log(module: str, message: str, keep: Callable[[logging.LogRecord], bool]) -> None:
    """Filter the log of one of vLLM's modules, whose source must hold `message`.

    The module is not imported, since most of vLLM cannot be while its platform loads.
    """
    package, *path = module.split(".")
    spec = find_spec(package)
    assert spec is not None
    file = Path(str(spec.origin)).parent.joinpath(*path).with_suffix(".py")
    require(file.is_file(), f"the module {module} is missing")
    require(message in file.read_text(encoding="utf-8"), f"{module} does not log {message!r}")
    logging.getLogger(module).addFilter(keep)


def _is_checked(name: str, value: object) -> bool:
    """Private data is a class's own state, and a constructor may have parameters of its own."""
    if name.startswith("__"):
        return False
    return inspect.isroutine(value) or not name.startswith("_")


def _check_member(kind: type, name: str, is_new: bool) -> None:
    bases = kind.__mro__[1:]
    holders = [base for base in bases if name in vars(base) | inspect.get_annotations(base)]
    if is_new:
        for base in holders:
            require(False, f"{_title(base, name)} exists, and {kind.__name__} would hide it")
        return
    theirs = next(base for base in bases if not _is_ours(base))
    require(holders, f"{_title(theirs, name)} is missing, which {kind.__name__} overrides")
    for base in holders:
        if not _is_ours(base) and inspect.isroutine(getattr(base, name, None)):
            _check_parameters(base, name, _parameters_of(kind, name))


def _check_replacement(owner: object, name: str, value: object) -> None:
    require(hasattr(owner, name), f"{_title(owner, name)} is missing")
    if inspect.isroutine(value) or inspect.isclass(value):
        _check_stand_in(owner, name, _parameters(value))


def _check_stand_in(owner: object, name: str, ours: list[Parameter]) -> None:
    """A function that stands in for a method takes its `self`, under any name."""
    require(hasattr(owner, name), f"{_title(owner, name)} is missing")
    _check_parameters(owner, name, _without_self(ours) if _takes_self(owner, name) else ours)


def _check_parameters(owner: object, name: str, ours: list[Parameter]) -> None:
    theirs = _parameters_of(owner, name)
    problem = f"{_title(owner, name)} takes ({_listed(theirs)}), not ({_listed(ours)})"
    require(_agree(ours, theirs), problem)


def _agree(ours: list[Parameter], theirs: list[Parameter]) -> bool:
    """Whether vLLM has each parameter that we name, and we take each one that it names."""
    positional = [x.name for x in ours if x.kind in _POSITIONAL]
    their_positional = [x.name for x in theirs if x.kind in _POSITIONAL]
    if any(a != b for a, b in zip(positional, their_positional, strict=False)):
        return False
    named = {x.name for x in ours if x.kind not in _VARIADIC}
    their_named = {x.name for x in theirs if x.kind not in _VARIADIC}
    they_take_ours = named <= their_named or any(x.kind in _VARIADIC for x in theirs)
    we_take_theirs = their_named <= named or any(x.kind in _VARIADIC for x in ours)
    return they_take_ours and we_take_theirs


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("hpu_attn.")


def _takes_self(owner: object, name: str) -> bool:
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    return inspect.isclass(owner) and not is_static


def _parameters_of(owner: object, name: str) -> list[Parameter]:
    """Those that a caller gives, which `self` and `cls` are not."""
    function = getattr(owner, name)
    if not _takes_self(owner, name):
        return _parameters(function)
    return _without_self(_parameters(getattr(function, "__func__", function)))


def _parameters(function: Any) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


def _without_self(parameters: list[Parameter]) -> list[Parameter]:
    return parameters[1:] if parameters and parameters[0].kind in _POSITIONAL else parameters


def _listed(parameters: list[Parameter]) -> str:
    bare = (x.replace(annotation=Parameter.empty, default=Parameter.empty) for x in parameters)
    return ", ".join(map(str, bare))


def _title(owner: object, name: str) -> str:
    return f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
