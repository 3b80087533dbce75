"""Splits shell text into commands and expands its variables. Nothing is run.

Messages give a line's number and never its text, which may hold a secret.
"""

import re
from collections.abc import Iterator, Mapping

from hpu_attn.config.errors import InputError
from hpu_attn.config.files import MOST_LEVELS
from hpu_attn.tools.doctor.recipe.contents import UNKNOWN

NAME = r"[A-Za-z_]\w*"
_LONGEST_WORD = 65_536  # characters, once it is expanded

_IN_BRACKETS = r"\((?:[^()]|" * MOST_LEVELS + r"\(\)" + r")*\)" * MOST_LEVELS
_DOLLAR = rf"\${_IN_BRACKETS}|\$\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|\$(?![({{])(?:{NAME}|[\d@*])?"
_SUBSTITUTION = rf"{_DOLLAR}|`[^`]*`"
_PIECE = rf"""'[^']*'|"(?:\\.|{_SUBSTITUTION}|[^"\\$`])*"|\\.|{_SUBSTITUTION}|[^\s;&|()<>'"\\$`]"""
_TOKEN = re.compile(
    rf"""(?P<blank>[^\S\n]+|\\\n|\#[^\n]*|\d*(?:>>?|<<<|<(?!<))&?|&>>?)
    |<<-?\ *["']?(?P<here>\w+)["']?
    |(?P<end>[\n;&|()])
    |(?P<word>{NAME}\+?=\((?:\#[^\n]*\n|'[^']*'|"[^"]*"|[^()'"\#])*\)|(?:{_PIECE})+)""",
    re.VERBOSE | re.DOTALL,
)
_PARAMETER = re.compile(rf"\$\{{?({NAME}|\d)(?:\[[@*]\])?(?::?[-=](.*)|:?\?.*)?(?<!\{{)\}}?")


def commands(text: str) -> Iterator[tuple[int, list[str]]]:
    """Each command's line and its words, still quoted. Redirections and comments are left out."""
    words: list[str] = []
    at, line, first, here, redirected = 0, 1, 1, None, False
    text += "\n"
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            raise InputError(f"a quote or a bracket on line {line} is never closed.")
        end = token.end()
        if token["word"]:
            first = first if words else line
            words += [] if redirected else [token["word"]]
            redirected = False
        elif token["end"]:
            if words:
                yield first, words
            words, redirected = [], False
            if here and token["end"] == "\n":
                last = re.compile(rf"^\t*{here}$", re.MULTILINE).search(text, end)
                end, here = last.end() if last else len(text), None
        else:
            here = token["here"] or here
            redirected |= token[0][0] != "#" and token[0].endswith((">", "<", "&"))
        line += text.count("\n", at, end)
        at = end


def expand(word: str, variables: Mapping[str, str], split: bool = True) -> list[str]:
    """The words that `word` comes to. With `split`, a variable outside quotes may give several."""
    results, quoted = [""], False
    for piece in re.findall(_PIECE, word, re.DOTALL):
        quoted |= piece[0] in "'\""
        if piece[0] == "'":
            results[-1] += piece[1:-1]
        elif piece[0] == '"':
            results[-1] += _interpolated(piece[1:-1], variables)
        elif piece[0] == "\\":
            results[-1] += piece[1].strip("\n")
        else:
            text = _interpolated(piece, variables)
            head, *others = re.split(r"\s+", text) if split else [text]
            results[-1] += head
            results += others
        _check_length(sum(map(len, results)))
    return [result for result in results if result or quoted or not split]


def _interpolated(text: str, variables: Mapping[str, str]) -> str:
    length = 0

    def replace(found: re.Match[str]) -> str:
        nonlocal length
        value = found[0][1].strip("\n") if found[0][0] == "\\" else _value(found[0], variables)
        _check_length(length := length + len(value))
        return value

    return re.sub(rf"""\\[$`"\\\n]|{_SUBSTITUTION}""", replace, text)


def _value(substitution: str, variables: Mapping[str, str]) -> str:
    if substitution == "$":
        return "$"
    if not (parameter := _PARAMETER.fullmatch(substitution)):
        return UNKNOWN
    name, default = parameter.groups()
    if default is not None and not variables.get(name):
        return " ".join(expand(x, variables, False)[0] for x in default.removesuffix("}").split())
    return variables.get(name, UNKNOWN)


def _check_length(length: int) -> None:
    if length > _LONGEST_WORD:
        raise InputError(f"a value in it expands to more than {_LONGEST_WORD} characters.")
