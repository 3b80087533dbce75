"""As much of a shell script's structure as decides which servers it starts."""

from dataclasses import dataclass

NAME = r"[A-Za-z_]\w*"


@dataclass(frozen=True)
class Text:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """`$name`, or `${name[subscript]:-operand}` with this or a similar operator."""

    name: str
    quoted: bool
    subscript: str = ""
    operator: str = ""
    operand: "Word" = ()


@dataclass(frozen=True)
class Computed:
    """A value that only running the script would give, such as that of `$(command)`."""

    script: str = ""


@dataclass(frozen=True)
class Array:
    items: tuple["Word", ...]


Part = Text | Parameter | Computed | Array
Word = tuple[Part, ...]


@dataclass(frozen=True)
class Command:
    line: int
    words: tuple[Word, ...]  # with any assignments
    here_document: str = ""
    writes_file: bool = False


@dataclass(frozen=True)
class Arm:
    """It is taken if its condition holds, or if the subject of a `case` fits a pattern."""

    body: "Block"
    condition: "Block" = ()
    patterns: tuple[Word, ...] = ()


@dataclass(frozen=True)
class Branch:
    """An `if`, a `case` or a `while`. The last arm is taken when no other is, and may be empty."""

    position: tuple[int, int]  # the line and the column
    arms: tuple[Arm, ...]
    subject: Word = ()


@dataclass(frozen=True)
class ForLoop:
    name: str
    values: tuple[Word, ...]
    body: "Block"


@dataclass(frozen=True)
class Function:
    name: str
    body: "Block"


@dataclass(frozen=True)
class Subshell:
    body: "Block"


Statement = Command | Branch | ForLoop | Function | Subshell
Block = tuple[Statement, ...]
