"""Makes the patches of `patch_table.py`, and no others. Each checks its target first.

`apply` makes those that hold for a whole process. The other functions patch one object, or for a
while: they look the attribute up in the table, and do nothing in a release that does not need it.
"""

import inspect
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from pkgutil import resolve_name
from typing import Any, TypeVar
from unittest import mock

from hpu_attn.vllm_plugin.versions import target_checks as checks
from hpu_attn.vllm_plugin.versions.patch_record import Patch, Way, When
from hpu_attn.vllm_plugin.versions.patch_table import PATCHES

_Class = TypeVar("_Class", bound=type)
_PLUGIN = "hpu_attn.vllm_plugin"


class UnlistedPatchError(RuntimeError):
    """Our own code makes a patch that the table lacks."""

    def __init__(self, target: str) -> None:
        super().__init__(f"The patch of {target} needs a row in versions/patch_table.py.")


@cache
def apply(when: When) -> None:
    """Make the table's patches for this moment, once in a process."""
    for patch in PATCHES[when]:
        if patch.is_needed:
            for target in patch.targets:
                _apply_to(target, patch)


def replace(owner: object, name: str, value: object) -> None:
    """Set an attribute that one object has."""
    if _is_needed(When.ON_ONE_OBJECT, Way.REPLACE, name):
        _replace(owner, name, value)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Like `replace`, until the context ends."""
    if not _is_needed(When.FOR_A_WHILE, Way.REPLACE, name):
        yield
        return
    checks.check_replacement(owner, name, value)
    with mock.patch.object(owner, name, value):
        yield


def add(owner: object, name: str, value: object) -> None:
    """Give one object an attribute of ours, under a name that vLLM does not use."""
    if _is_needed(When.ON_ONE_OBJECT, Way.ADD, name):
        _add(owner, name, value)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace one object's method. `wrapper` gets the original, and then its arguments."""
    if _is_needed(When.ON_ONE_OBJECT, Way.WRAP, name):
        _wrap(owner, name, wrapper)


def edited(owner: object, name: str, when: When = When.ON_ONE_OBJECT) -> dict[Any, Any]:
    """One of vLLM's dictionaries, for the caller to change."""
    if not _is_needed(when, Way.EDIT, name):
        return {}
    checks.check_present(owner, name)
    return getattr(owner, name)


def overrides(*, adds: Collection[str] = ()) -> Callable[[_Class], _Class]:
    """Decorate each class of ours that derives from one of vLLM's.

    Each of its methods and public attributes must override one of a base, with the same
    parameters. Only those named in `adds` are new, and no base may have them. An override of one
    of vLLM's private methods must be in the table.
    """

    def check(kind: _Class) -> _Class:
        for name, value in vars(kind).items():
            if not _is_checked(name, value):
                continue
            if name in adds:
                checks.check_new_member(kind, name)
                continue
            checks.check_override(kind, name)
            if name.startswith("_") and checks.overridden_bases(kind, name):
                _require_listed_override(kind, name)
        return kind

    return check


def _is_checked(name: str, value: object) -> bool:
    """Private data is a class's own state, and a constructor may have parameters of its own."""
    if name.startswith("__"):
        return False
    return inspect.isroutine(value) or not name.startswith("_")


def _require_listed_override(kind: type, name: str) -> None:
    for patch in PATCHES[When.IN_A_SUBCLASS]:
        is_of_this_class = kind.__module__ == f"{_PLUGIN}.{patch.by}"
        if is_of_this_class and name in patch.attributes and patch.is_needed:
            return
    raise UnlistedPatchError(checks.title_of(kind, name))


@cache  # Some are made in every step.
def _is_needed(when: When, way: Way, name: str) -> bool:
    patches = [patch for patch in PATCHES[when] if patch.way is way and name in patch.attributes]
    if not patches:
        raise UnlistedPatchError(name)
    return any(patch.is_needed for patch in patches)


def _apply_to(target: str, patch: Patch) -> None:
    module, _, path = target.partition(":")
    ours = resolve_name(f"{_PLUGIN}.{patch.by}")
    if patch.way is Way.FILTER_LOG:
        checks.check_logged(module, message=path)
        logging.getLogger(module).addFilter(ours)
        return
    class_name, _, name = path.rpartition(".")
    try:
        owner = resolve_name(f"{module}:{class_name}")
    except (ImportError, AttributeError) as error:
        raise checks.mismatch(f"{target} cannot be imported ({error})") from error
    _WAYS[patch.way](owner, name, ours)


def _replace(owner: object, name: str, value: object) -> None:
    checks.check_replacement(owner, name, value)
    setattr(owner, name, value)


def _add(owner: object, name: str, value: object) -> None:
    checks.check_absent(owner, name)
    setattr(owner, name, value)


def _edit(owner: object, name: str, edit: Callable[[Any], None]) -> None:
    checks.check_present(owner, name)
    edit(getattr(owner, name))


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    checks.check_stand_in(owner, name, checks.parameters(wrapper)[1:])
    original = getattr(owner, name)
    is_classmethod = isinstance(inspect.getattr_static(owner, name), classmethod)
    if is_classmethod:
        original = original.__func__

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if is_classmethod else wrapped)


def _precede(owner: object, name: str, first: Callable[..., None]) -> None:
    def both(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return method(*args, **kwargs)

    checks.check_stand_in(owner, name, checks.parameters(first))
    _wrap(owner, name, both)


_WAYS: dict[Way, Callable[[object, str, Any], None]] = {
    Way.WRAP: _wrap,
    Way.PRECEDE: _precede,
    Way.REPLACE: _replace,
    Way.ADD: _add,
    Way.EDIT: _edit,
}
