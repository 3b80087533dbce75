"""Decides which arm of a branch a script takes, or else has each one taken in turn."""

import operator
import re
from collections.abc import Hashable
from fnmatch import fnmatchcase

from hpu_attn.tools.doctor.recipe.contents import UNKNOWN
from hpu_attn.tools.doctor.recipe.shell.scope import Scope
from hpu_attn.tools.doctor.recipe.shell.syntax import Arm, Branch, Command

_COMPARISONS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}


class Turns:
    """Each reading of a script takes the next arm of every open branch that it reaches."""

    def __init__(self) -> None:
        self._readings: dict[Hashable, int] = {}  # how many earlier ones reached the branch
        self._num_arms: dict[Hashable, int] = {}
        self._reached: set[Hashable] = set()

    def choose(self, key: Hashable, arms: list[Arm]) -> Arm:
        self._num_arms[key] = len(arms)
        self._reached.add(key)
        return arms[self._readings.get(key, 0) % len(arms)]

    def end_reading(self) -> bool:
        """Returns whether each arm has had its turn."""
        for key in self._reached:
            self._readings[key] = self._readings.get(key, 0) + 1
        self._reached.clear()
        return all(self._readings[key] >= count for key, count in self._num_arms.items())


def possible_arms(branch: Branch, scope: Scope) -> list[Arm]:
    """The arms that may be taken, as far as the script's own values tell."""
    possible: list[Arm] = []
    for arm in branch.arms[:-1]:
        holds = _fits(branch, arm, scope) if arm.patterns else _holds(arm, scope)
        if holds:
            return [*possible, arm]
        if holds is None:
            possible.append(arm)
    return [*possible, branch.arms[-1]]


def _fits(branch: Branch, arm: Arm, scope: Scope) -> bool | None:
    subject = scope.value(branch.subject)
    patterns = [scope.value(pattern) for pattern in arm.patterns]
    if "*" in patterns:
        return True
    if UNKNOWN in subject or not all(re.fullmatch(r"[\w.*/=-]{0,64}", text) for text in patterns):
        return None
    return any(fnmatchcase(subject, pattern) for pattern in patterns)


def _holds(arm: Arm, scope: Scope) -> bool | None:
    """None unless the condition is one plain test of known values."""
    if len(arm.condition) != 1 or not isinstance(arm.condition[0], Command):
        return None
    words = [scope.value(word) for word in arm.condition[0].words]
    if words[:1] == ["getopts"] and not scope.positional:
        return False
    if any(UNKNOWN in word for word in words):
        return None
    match words:
        case ["true" | "false" as outcome]:
            return outcome == "true"
        case ["[" | "[[", "-n", text, _] | ["[" | "[[", text, _]:
            return text != ""
        case ["[" | "[[", "-z", text, _]:
            return text == ""
        case ["[" | "[[", left, "=" | "==" | "!=" as test, right, _] if not {*"*?["} & {*right}:
            return (left == right) != (test == "!=")
        case ["[" | "[[", left, test, right, _] if test in _COMPARISONS:
            if re.fullmatch(r"\d{1,18} \d{1,18}", f"{left} {right}"):
                return _COMPARISONS[test](int(left), int(right))
    return None
