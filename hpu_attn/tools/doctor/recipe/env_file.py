"""Reads an env file: lines of NAME=value, in which a value needs no quotes."""

import re

from hpu_attn.tools.doctor.recipe.contents import UNKNOWN, Recipe
from hpu_attn.tools.doctor.recipe.launchers import mentions_server
from hpu_attn.tools.doctor.recipe.shell.scope import Scope
from hpu_attn.tools.doctor.recipe.shell.syntax import NAME

# A name alone takes the caller's value.
_LINE = re.compile(rf"(?:export\s+)?(?P<name>{NAME})(?:\s*=(?P<value>.*)|\s+#.*)?")
_QUOTED = re.compile(r"""(?:'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)");?(?:\s+#.*)?""")
_SIGNS_OF_A_SCRIPT = re.compile(rf"""^["'(]|\\$|\$\(|`|;.|&&|\sserve\b|\s(export\s)?{NAME}=""")


def is_env_file(text: str) -> bool:
    if text.startswith("#!") or mentions_server("\n".join(_lines(text))):
        return False
    for line in _lines(text):
        found = _LINE.fullmatch(line)
        if not found:
            return False
        value = (found["value"] or "").strip()
        if _QUOTED.fullmatch(value):
            continue
        value = _without_comment(value)
        if _SIGNS_OF_A_SCRIPT.search(value) and not value.startswith("--"):
            return False
        if value.endswith("\\"):
            return False
    return True


def read_env_file(text: str, recipe: Recipe) -> None:
    scope = Scope(recipe.budget, recipe.variables)
    for line in _lines(text):
        found = _LINE.fullmatch(line)
        if found and found["value"] is not None:
            scope.set(found["name"], _value(found["value"], scope))


def _value(text: str, scope: Scope) -> str:
    quoted = _QUOTED.fullmatch(text.strip())
    if not quoted:
        return scope.interpolate(_without_comment(text).strip().removesuffix(";"))
    if quoted["single"] is not None:
        return quoted["single"]
    if "$(" in quoted["double"]:
        return UNKNOWN
    return scope.interpolate(re.sub(r'\\(["\\])', r"\1", quoted["double"]))


def _without_comment(text: str) -> str:
    return re.split(r"\s#", text, maxsplit=1)[0]


def _lines(text: str) -> list[str]:
    lines = (line.strip() for line in text.split("\n"))
    return [line for line in lines if line and not line.startswith("#")]
