"""Reads a systemd unit."""

import re
import shlex

from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe.contents import READS_ANOTHER_FILE, Recipe
from hpu_attn.tools.doctor.recipe.script import Shell
from hpu_attn.tools.doctor.recipe.shell.scope import Scope


def read_unit(path: str, text: str, recipe: Recipe) -> None:
    scope = Scope(recipe.budget, recipe.variables)
    commands = []
    for line, setting in _settings(text):
        key, _, value = setting.partition("=")
        key = key.strip()
        if key == "Environment":
            for assignment in _words(value, line):
                name, equals, assigned = assignment.partition("=")
                if not equals:
                    raise InputError(f'line {line} has a word without `=`. Write "NAME=a b".')
                scope.set(name, assigned)
        elif key == "EnvironmentFile":
            recipe.note(READS_ANOTHER_FILE)
        elif key == "ExecStart":
            commands.append((line, _words(value.strip().lstrip("-+!:@"), line)))
        elif key.startswith(("--", "VLLM_", "PT_HPU")):
            raise InputError(
                f"line {line} is no setting of systemd. Put Environment= before a variable, and "
                "end a line that goes on with a backslash."
            )
    for line, words in commands:  # They see every variable, wherever it stands.
        expanded = [argument for word in words for argument in _expand(word, scope)]
        Shell(recipe, f"{path}, line {line}", recipe.variables).run_words(expanded)


def _settings(text: str) -> list[tuple[int, str]]:
    """Each setting's first line, and its text with the lines that continue it."""
    settings: list[tuple[int, list[str]]] = []
    continues = False
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.startswith(("#", ";")):
            continue
        if not continues:
            settings.append((number, []))
        settings[-1][1].append(line.removesuffix("\\"))
        continues = line.endswith("\\")
    return [(number, " ".join(lines)) for number, lines in settings]


def _words(text: str, line: int) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise InputError(f"a quote on line {line} is never closed.") from None


def _expand(word: str, scope: Scope) -> list[str]:
    """$NAME as a word of its own is split at blanks. Within a word, only ${NAME} is replaced."""
    if re.fullmatch(r"\$\w+", word):
        arguments = scope.interpolate(word).split()
        scope.budget.spend(steps=len(arguments))
        return arguments

    def replacement(found: re.Match[str]) -> str:
        return "$" if found[0] == "$$" else scope.interpolate(found[0])

    return [re.sub(r"\$\$|\$\{\w+\}", replacement, word)]
