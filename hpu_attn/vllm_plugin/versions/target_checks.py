"""Checks that the target of a patch or an override is as we expect it.

Python lets anyone set an attribute that nothing reads, or define a method that nothing calls. So a
patch whose target has moved would do nothing. These checks raise a `PatchError` that names it.
"""

import inspect
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from inspect import Parameter
from pathlib import Path
from typing import Any

from hpu_attn.config.errors import InputError

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class PatchError(InputError):
    """The installed vLLM is not as one of our patches or overrides expects."""


def mismatch(problem: str) -> PatchError:
    """`problem` names the target."""
    return PatchError(
        f"hpu_attn cannot adapt vLLM {version('vllm')}: {problem}. Install a tested version "
        "with scripts/install_vllm.sh."
    )


def require(holds: object, problem: str) -> None:
    """Raise a PatchError unless a condition on vLLM holds."""
    if not holds:
        raise mismatch(problem)


def check_present(owner: object, name: str) -> None:
    if not hasattr(owner, name):
        raise mismatch(f"{title_of(owner, name)} is missing")


def check_absent(owner: object, name: str) -> None:
    require(not hasattr(owner, name), f"{title_of(owner, name)} exists, and would be hidden")


def check_replacement(owner: object, name: str, value: object) -> None:
    """A function or class must take the parameters of the one that it replaces."""
    check_present(owner, name)
    if inspect.isroutine(value) or inspect.isclass(value):
        check_stand_in(owner, name, parameters(value))


def check_stand_in(owner: object, name: str, ours: list[Parameter]) -> None:
    """A function that stands in for a method takes its `self`, under any name."""
    check_present(owner, name)
    if _takes_self(owner, name):
        ours = _without_self(ours)
    _check_parameters(owner, name, ours)


def check_new_member(kind: type, name: str) -> None:
    """No base of our class may have a member of this name."""
    if bases := _bases_with(kind, name):
        raise mismatch(f"{title_of(bases[0], name)} exists, and {kind.__name__} would hide it")


def check_override(kind: type, name: str) -> None:
    """A base of our class must have this member, with the same parameters."""
    if not _bases_with(kind, name):
        base = next(base for base in kind.__mro__[1:] if not _is_ours(base))
        raise mismatch(f"{title_of(base, name)} is missing, which {kind.__name__} overrides")
    for base in overridden_bases(kind, name):
        _check_parameters(base, name, _caller_parameters(kind, name))


def overridden_bases(kind: type, name: str) -> list[type]:
    """Those of vLLM's classes whose method of this name our class overrides."""
    bases = [base for base in _bases_with(kind, name) if not _is_ours(base)]
    return [base for base in bases if inspect.isroutine(getattr(base, name, None))]


def check_logged(module: str, message: str) -> None:
    """The module's source must hold the message.

    It is not imported, since most of vLLM cannot be while its platform loads.
    """
    package, *path = module.split(".")
    spec = find_spec(package)
    assert spec is not None
    file = Path(str(spec.origin)).parent.joinpath(*path).with_suffix(".py")
    require(file.is_file(), f"the module {module} is missing")
    require(message in file.read_text(encoding="utf-8"), f"{module} does not log {message!r}")


def parameters(function: Callable[..., Any]) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


def title_of(owner: object, name: str) -> str:
    """Such as "Scheduler.schedule". The owner is a module, a class or an instance."""
    return f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"


def _check_parameters(owner: object, name: str, ours: list[Parameter]) -> None:
    theirs = _caller_parameters(owner, name)
    problem = f"{title_of(owner, name)} takes ({_listed(theirs)}), not ({_listed(ours)})"
    require(_agree(ours, theirs), problem)


def _agree(ours: list[Parameter], theirs: list[Parameter]) -> bool:
    """Whether both have their positional parameters in one order, and each takes the other's."""
    for our_name, their_name in zip(_positional(ours), _positional(theirs), strict=False):
        if our_name != their_name:
            return False
    return _takes_all(ours, theirs) and _takes_all(theirs, ours)


def _takes_all(taken: list[Parameter], given: list[Parameter]) -> bool:
    if any(parameter.kind in _VARIADIC for parameter in taken):
        return True
    names = {parameter.name for parameter in taken}
    return all(parameter.name in names or parameter.kind in _VARIADIC for parameter in given)


def _positional(signature: list[Parameter]) -> list[str]:
    return [parameter.name for parameter in signature if parameter.kind in _POSITIONAL]


def _bases_with(kind: type, name: str) -> list[type]:
    return [base for base in kind.__mro__[1:] if name in vars(base) | inspect.get_annotations(base)]


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("hpu_attn.")


def _takes_self(owner: object, name: str) -> bool:
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    return inspect.isclass(owner) and not is_static


def _caller_parameters(owner: object, name: str) -> list[Parameter]:
    """Those that a caller gives, which `self` and `cls` are not."""
    function = getattr(owner, name)
    if not _takes_self(owner, name):
        return parameters(function)
    return _without_self(parameters(getattr(function, "__func__", function)))


def _without_self(signature: list[Parameter]) -> list[Parameter]:
    if signature and signature[0].kind in _POSITIONAL:
        return signature[1:]
    return signature


def _listed(signature: list[Parameter]) -> str:
    empty = Parameter.empty
    bare = (parameter.replace(annotation=empty, default=empty) for parameter in signature)
    return ", ".join(map(str, bare))
