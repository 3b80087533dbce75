"""A script's variables, and what its words expand to with them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe.budget import Budget
from hpu_attn.tools.doctor.recipe.contents import UNKNOWN
from hpu_attn.tools.doctor.recipe.shell.parser import parse
from hpu_attn.tools.doctor.recipe.shell.syntax import Command, Parameter, Text, Word

_LONGEST_VALUE = 65_536  # characters
_MOST_ITEMS = 4096  # in an array
_MOST_VARIABLES = 2048
_BETWEEN_WORDS = Text(" ", quoted=False)


@dataclass
class Scope:
    budget: Budget
    variables: dict[str, str] = field(default_factory=dict)
    arrays: dict[str, list[str]] = field(default_factory=dict)
    positional: list[str] = field(default_factory=list)  # $1, $2 and so on

    def copy(self) -> "Scope":
        self.budget.spend(characters=len(self.variables) + len(self.arrays))
        return replace(self, variables=dict(self.variables), arrays=dict(self.arrays))

    def set(self, name: str, value: str) -> None:
        _check_length(len(value))
        self.variables[name] = value
        if len(self.variables) > _MOST_VARIABLES:
            raise InputError(f"it sets more than {_MOST_VARIABLES} variables.")

    def update(self, variables: Mapping[str, str]) -> None:
        self.budget.spend(steps=len(variables))
        for name, value in variables.items():
            self.set(name, value)

    def set_array(self, name: str, items: list[str]) -> None:
        if len(items) > _MOST_ITEMS:
            raise InputError(f"an array in it expands to more than {_MOST_ITEMS} words.")
        self.arrays[name] = items

    def expand(self, *words: Word) -> list[str]:
        """The arguments that the words come to. A variable outside quotes may give several."""
        arguments: list[list[str]] = []
        for word in words:
            is_open = False  # whether the next text belongs to the last argument
            for piece in self._pieces(word):
                texts = [piece.text] if piece.quoted else re.split(r"[ \t\n]+", piece.text)
                self.budget.spend(steps=len(texts) - 1)
                for index, text in enumerate(texts):
                    is_open = is_open and index == 0
                    if is_open:
                        arguments[-1].append(text)
                    elif text or piece.quoted:
                        arguments.append([text])
                        is_open = True
        return ["".join(texts) for texts in arguments]

    def value(self, word: Word) -> str:
        """The word as one text, as on the right of an assignment."""
        return "".join(piece.text for piece in self._pieces(word))

    def interpolate(self, text: str) -> str:
        """Replace `$NAME` and `${NAME:-default}` in plain text, as Docker and Compose do."""
        if "$" not in text:
            return text
        self.budget.spend(steps=len(text))
        escaped = re.sub(r'["\\`]|\$(?![\w{])', r"\\\g<0>", text)
        try:
            [command] = parse(f': "{escaped}"')
        except ValueError:
            raise InputError("a `${` in one of its values is never closed, or is empty.") from None
        assert isinstance(command, Command)
        return self.value(command.words[1])

    def _pieces(self, word: Word) -> Iterator[Text]:
        length = 0
        for part in word:
            if isinstance(part, Text):
                pieces = [part]
            elif isinstance(part, Parameter):
                pieces = self._parameter(part)
            else:
                pieces = [Text(UNKNOWN, quoted=True)]
            added = sum(len(piece.text) for piece in pieces)
            length += added
            _check_length(length)
            self.budget.spend(steps=len(pieces), characters=added)
            yield from pieces

    def _parameter(self, parameter: Parameter) -> list[Text]:
        values = self._values(parameter)
        action = parameter.operator.lstrip(":")
        is_set = bool(values)
        if parameter.operator.startswith(":"):
            is_set = any(values or ())
        if action == "+":
            return self._operand(parameter) if is_set else [Text("", parameter.quoted)]
        if action == "=" and not is_set:
            self.set(parameter.name, self.value(parameter.operand))
            return [Text(self.variables[parameter.name], parameter.quoted)]
        if action == "-" and not is_set:
            return self._operand(parameter)
        if values is None:  # The script's caller may set it.
            return [Text(UNKNOWN, quoted=True)]
        if "@" not in (parameter.name, parameter.subscript):
            return [Text(" ".join(values), parameter.quoted)]
        pieces = []
        for value in values:
            pieces += [_BETWEEN_WORDS, Text(value, parameter.quoted)]
        return pieces[1:]

    def _operand(self, parameter: Parameter) -> list[Text]:
        if not parameter.operand:
            return [Text("", parameter.quoted)]
        return list(self._pieces(parameter.operand))

    def _values(self, parameter: Parameter) -> list[str] | None:
        """One for a plain variable, and any number for an array. None if it is not set."""
        name = parameter.name
        if name in ("@", "*"):
            return self.positional
        if name == "#":
            return [str(len(self.positional))]
        if name.isdigit():
            index = int(name[:9])
            return self.positional[index - 1 : index] or None
        if name in self.arrays and parameter.subscript in ("@", "*"):
            return self.arrays[name]
        if name in self.arrays:
            index = int(parameter.subscript or 0)
            return self.arrays[name][index : index + 1] or None
        return [self.variables[name]] if name in self.variables else None


def _check_length(length: int) -> None:
    if length > _LONGEST_VALUE:
        raise InputError(f"a value in it expands to more than {_LONGEST_VALUE} characters.")
