"""Checks the fields of a document that was read from JSON or YAML, with msgspec.

msgspec's errors name the field and the cause. This adds the value, and advice where there is any.
An error's message continues "File x: ...".
"""

import re
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from hpu_attn.config.errors import InputError, advice_on_name

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]

_Type = TypeVar("_Type")


class _Versioned(msgspec.Struct):
    format_version: Positive


def check_version(document: object, newest: int) -> None:
    """Call it before `convert`, since a later format's new keys are no typos."""
    version = convert(document, _Versioned).format_version
    if version > newest:
        raise InputError(
            f"format_version={version} is newer than this release reads ({newest}). "
            "Upgrade hpu_attn."
        )


def convert(value: object, kind: type[_Type], name: str = "") -> _Type:
    """Return `value` as a `kind`. If it is part of a document, `name` is its path there."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at ")
    path = place.partition("$")[2].rstrip("`")
    field = (name + path).lstrip(".") or "the file"
    keys = re.findall(r"\w+|\[\.\.\.\]", path)
    if missing := re.fullmatch(r"Object missing required field `(.*)`", cause):
        raise InputError(f"{field} lacks the key {missing[1]!r}.")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        advice = advice_on_name(unknown[1], _field_names(kind, keys))
        raise InputError(f"{field} has the unknown key {unknown[1]!r:.60}. {advice}")
    if place.startswith("`key`"):
        raise InputError(f"{field} has a key that is not text.")
    found = _value_at(value, keys)
    if found is None or (isinstance(found, str) and not found.strip()):
        raise InputError(f"{field} is empty.")
    equals = "=" if name or path else " holds "
    cause = cause[0].lower() + cause[1:].replace("`", "")
    raise InputError(f"{field}{equals}{found!r:.60}: {cause}.{_advice_on_type(cause)}")


def _advice_on_type(cause: str) -> str:
    if re.fullmatch(r"expected (int|float).*, got str", cause):
        return " Write a number such as 3700 or 1.5, without quotes, commas, spaces or a unit."
    if cause.endswith("got str"):
        return " Only text takes quotes."
    if re.fullmatch(r"expected str, got (int|float|bool|date.*)", cause):
        return " Put it in quotes."
    return ""


def _value_at(value: Any, keys: Sequence[str]) -> object:
    """msgspec writes [...] for the key of a mapping. There the whole mapping is returned."""
    for key in keys:
        if key == "[...]":
            break
        value = value[int(key)] if isinstance(value, list) else value[key]
    return value


def _field_names(kind: type, keys: Sequence[str]) -> list[str]:
    """The names of the fields of the record that `keys` lead to."""
    found: Any = msgspec.inspect.type_info(kind)
    for key in keys:
        if isinstance(found, msgspec.inspect.ListType):
            found = found.item_type
        elif isinstance(found, msgspec.inspect.DictType):
            found = found.value_type
        else:
            found = next(field.type for field in found.fields if field.encode_name == key)
        if isinstance(found, msgspec.inspect.UnionType):  # an optional record
            found = found.types[0]
    return [field.encode_name for field in found.fields]
