"""Turns a stretch of tree-sitter's tree into words.

The tree says where each quote and substitution ends. The plain text between them is taken from the
source, since the grammar drops blanks within quotes, and cuts or joins some words wrongly.
"""

import re
from collections.abc import Iterable, Iterator

from tree_sitter import Node

from hpu_attn.config.errors import InputError
from hpu_attn.config.files import MOST_LEVELS, TOO_DEEP
from hpu_attn.tools.doctor.recipe.shell.syntax import (
    NAME,
    Array,
    Computed,
    Parameter,
    Part,
    Text,
    Word,
)

_LEFT_OUT = ("comment", "file_redirect", "herestring_redirect")
_COMMANDS = ("command_substitution", "process_substitution")
_ENCLOSED = (
    *("string", "raw_string", "ansi_c_string", "expansion", "array"),
    *("arithmetic_expansion", "brace_expression", *_COMMANDS, *_LEFT_OUT),
)
_PLAIN_PIECE = re.compile(
    rf"\\(?P<escaped>.)|\$(?P<name>{NAME}|[\d@*#?!$])|(?P<blank>[ \t\n])|[^\\$ \t\n]+|.",
    re.DOTALL | re.ASCII,
)
_EXPANSION = re.compile(
    rf"\$\{{(?P<name>{NAME}|\d+|[@*#])(?:\[(?P<subscript>[@*]|\d{{1,4}})\])?"
    r"(?:(?P<operator>:?[-=+?])|\}$)",
    re.ASCII,
)
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\'": "'", '\\"': '"', "\\\\": "\\"}
_LINE_END = Text("\n", quoted=False)
_BLANKS = (Text(" ", quoted=False), Text("\t", quoted=False), _LINE_END)


class WordReader:
    def __init__(self, source: bytes) -> None:
        self._source = source

    def text(self, node: Node) -> str:
        return self._source[node.start_byte : node.end_byte].decode()

    def lines(self, node: Node) -> list[tuple[Word, ...]]:
        """The words of each line. The grammar runs on into a line that begins with a backslash."""
        lines: list[list[Part]] = [[]]
        for part in self._parts([node], node.start_byte, node.end_byte):
            if part == _LINE_END:
                lines.append([])
            else:
                lines[-1].append(part)
        return [_split(parts) for parts in lines]

    def words(self, nodes: list[Node]) -> tuple[Word, ...]:
        """The words of nodes that follow each other."""
        if not nodes:
            return ()
        return _split(self._parts(nodes, nodes[0].start_byte, nodes[-1].end_byte))

    def _parts(
        self, nodes: list[Node], start: int, end: int, quoted: bool = False, depth: int = 0
    ) -> Iterator[Part]:
        if depth > MOST_LEVELS:
            raise InputError(TOO_DEEP)
        for node in _enclosed_among(nodes):
            # Within quotes, a node begins with the blanks before it.
            node_start = node.end_byte - len(self._source[node.start_byte : node.end_byte].lstrip())
            if node_start >= start:
                yield from _plain_parts(self._source[start:node_start].decode(), quoted)
                yield from self._enclosed_parts(node, node_start, quoted, depth + 1)
                start = node.end_byte
        yield from _plain_parts(self._source[start:end].decode(), quoted)

    def _enclosed_parts(self, node: Node, start: int, quoted: bool, depth: int) -> Iterator[Part]:
        text = self.text(node).lstrip()
        last = node.end_byte - 1
        if node.type == "string":
            parts = list(self._parts(node.children, start + 1, last, True, depth))
            yield from parts or [Text("", quoted=True)]
        elif node.type == "raw_string":
            yield Text(text if quoted else text[1:-1], quoted=True)
        elif node.type == "ansi_c_string":
            unescaped = re.sub(r"\\.", lambda found: _ESCAPES.get(found[0], found[0]), text[2:-1])
            yield Text(unescaped, quoted=True)
        elif node.type == "array":
            yield Array(_split(self._parts(node.children, start + 1, last, False, depth)))
        elif node.type == "expansion" and (found := _EXPANSION.match(text)):
            operand = self._parts(node.children, start + found.end(), last, quoted, depth)
            yield Parameter(
                found["name"],
                quoted,
                subscript=found["subscript"] or "",
                operator=found["operator"] or "",
                operand=tuple(operand),
            )
        elif node.type in _COMMANDS:
            yield Computed(text[1:-1].removeprefix("("))
        elif node.type not in _LEFT_OUT:
            yield Computed()


def _enclosed_among(nodes: list[Node]) -> Iterator[Node]:
    """The outermost quotes and substitutions, in the order of the source."""
    waiting = nodes[::-1]
    while waiting:
        node = waiting.pop()
        if node.type in _ENCLOSED:
            yield node
        else:
            waiting += node.children[::-1]


def _plain_parts(text: str, quoted: bool) -> Iterator[Part]:
    for piece in _PLAIN_PIECE.finditer(text):
        escaped = piece["escaped"]
        if piece["name"]:
            yield Parameter(piece["name"], quoted)
        elif escaped is None:
            yield Text(piece[0], quoted)
        elif escaped != "\n":
            keeps_backslash = quoted and escaped not in '$`"\\'
            yield Text(piece[0] if keeps_backslash else escaped, quoted=True)


def _split(parts: Iterable[Part]) -> tuple[Word, ...]:
    words: list[list[Part]] = [[]]
    for part in parts:
        if part in _BLANKS:
            words.append([])
        else:
            words[-1].append(part)
    return tuple(tuple(word) for word in words if word)
