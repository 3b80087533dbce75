"""Parses shell text with tree-sitter-bash, into the statements of `syntax`."""

import re
from collections.abc import Iterator, Sequence

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe.shell.syntax import (
    Arm,
    Block,
    Branch,
    Command,
    ForLoop,
    Function,
    Parameter,
    Statement,
    Subshell,
)
from hpu_attn.tools.doctor.recipe.shell.words import WordReader

MOST_NESTING = 48  # levels of statements, calls and scripts within scripts
TOO_NESTED = f"it nests more than {MOST_NESTING} levels deep."
# The grammar's time is quadratic in the length of a pipeline, and in the arrays that are left open.
_MOST_PIPES_AND_ARRAYS = 2000
_BASH = Language(tree_sitter_bash.language())
_SIMPLE_COMMANDS = (
    *("command", "declaration_command", "unset_command", "test_command"),
    *("variable_assignment", "variable_assignments"),
)
_QUOTES = ('"', "`")
_OPENERS = {
    **dict.fromkeys(("(", "((", "$(", "$((", "${", "{", "[", "[["), "a bracket"),
    **{keyword: f"the `{keyword}`" for keyword in ("if", "case", "for", "while", "until")},
    "heredoc_start": "a here-document",
}
_REGEX_TEST = re.compile(r" =~ .{1,200}? \]\]")
_NO_ARM = Arm(body=())


def parse(text: str, first_line: int = 1) -> Block:
    if text.count("|") + text.count("=(") > _MOST_PIPES_AND_ARRAYS:
        raise InputError(f"it has more than {_MOST_PIPES_AND_ARRAYS} pipes and arrays.")
    # The grammar cannot read empty backticks, or some regular expressions. Neither matters here.
    text = _REGEX_TEST.sub(" =~ pattern ]]", text.replace("``", ""))
    # The empty line ends a last command that has a backslash too many.
    source = f"{text}\n\n".encode(errors="replace")
    root = Parser(_BASH).parse(source).root_node
    if root.has_error:
        raise InputError(_first_fault(root, source, first_line))
    return _Converter(source, first_line).block(root.children, depth=0)


def _first_fault(node: Node, source: bytes, first_line: int) -> str:
    while not node.is_error and (faulty := [child for child in node.children if child.has_error]):
        parent = node
        node = faulty[0]
        if node.is_missing:
            node = parent
            break
    line = first_line + node.start_point[0]
    its_text = source.split(b"\n")[node.start_point[0]]
    if re.search(rb"<[\w./ -]{1,80}>", its_text):
        return _placeholder(line)
    for child in node.children:
        opened = first_line + child.start_point[0]
        if child.type in _QUOTES:
            return f"a quote on line {opened} is never closed."
        if child.type in _OPENERS:
            return (
                f"{_OPENERS[child.type]} on line {opened} is never closed, or holds syntax that is "
                "not understood."
            )
    if its_text.count(b"'") % 2:
        return f"a quote on line {line} is never closed."
    return (
        f"its shell syntax is not understood on line {line}. Look there and above for a quote or "
        "a bracket that is never closed."
    )


def _placeholder(line: int) -> str:
    return f"line {line} has a placeholder in angle brackets. Put a value in its place."


class _Converter:
    def __init__(self, source: bytes, first_line: int) -> None:
        self._reader = WordReader(source)
        self._first_line = first_line

    def block(self, nodes: Sequence[Node], depth: int) -> Block:
        return tuple(statement for node in nodes for statement in self._convert(node, depth + 1))

    def _convert(
        self, node: Node, depth: int, redirects: Sequence[Node] = ()
    ) -> Iterator[Statement]:
        """The grammar puts `redirects` after a whole list, but they are its last command's."""
        if depth > MOST_NESTING:
            raise InputError(TOO_NESTED)
        body = node.children_by_field_name("body")
        if node.type in _SIMPLE_COMMANDS:
            yield from self._commands(node, redirects)
        elif node.type == "redirected_statement":
            its_redirects = [child for child in node.named_children if child not in body]
            for statement in body:
                yield from self._convert(statement, depth + 1, [*its_redirects, *redirects])
            yield from self.block(its_redirects, depth)  # A pipeline may go on after <<EOF.
        elif node.type == "list":
            yield from self._list(node, depth, redirects)
        elif node.type == "pipeline":
            yield from self.block(node.children[:-1], depth)
            yield from self._convert(node.children[-1], depth + 1, redirects)
        elif node.type == "negated_command":
            yield Command(self._line(node), words=())  # So it is not taken for a plain test.
            yield from self._convert(node.children[-1], depth + 1, redirects)
        elif node.type == "if_statement":
            yield self._if(node, depth)
        elif node.type == "case_statement":
            yield self._case(node, depth)
        elif node.type == "while_statement" and node.children[0].type == "while":
            condition = self.block(node.children_by_field_name("condition"), depth)
            yield Branch(self._position(node), (Arm(self.block(body, depth), condition), _NO_ARM))
        elif node.type == "for_statement":
            name = self._reader.text(node.children_by_field_name("variable")[0])
            values = self._reader.words(node.children_by_field_name("value"))
            yield ForLoop(name, values or ((Parameter("@", True),),), self.block(body, depth))
        elif node.type == "function_definition":
            name = self._reader.text(node.children_by_field_name("name")[0])
            yield Function(name, self.block(body, depth))
        elif node.type == "subshell":
            yield Subshell(self.block(node.children, depth))
        elif not node.type.endswith("expression"):
            yield from self.block(node.named_children, depth)

    def _commands(self, node: Node, redirects: Sequence[Node]) -> Iterator[Command]:
        line = self._line(node)
        *earlier_lines, words = self._reader.lines(node)
        for earlier_words in earlier_lines:
            yield Command(line, earlier_words)
        here_document = ""
        writes_file = False
        waiting = [*redirects, *node.children_by_field_name("redirect")]
        for redirect in waiting:
            waiting += redirect.children_by_field_name("redirect")
            targets = redirect.children_by_field_name("destination")
            if targets and self._reader.text(targets[0]).startswith("--"):
                raise InputError(_placeholder(self._line(redirect)))
            # The grammar takes the words after a redirection for more targets.
            words += self._reader.words(targets[1:] + redirect.children_by_field_name("argument"))
            for child in redirect.children:
                writes_file |= child.type in (">", ">>")
                if child.type == "heredoc_body":
                    here_document = self._reader.text(child)
            if redirect.type == "herestring_redirect":
                here_document = self._reader.text(redirect.children[-1]).strip("'\"")
        yield Command(line, words, here_document, writes_file)

    def _list(self, node: Node, depth: int, redirects: Sequence[Node]) -> Iterator[Statement]:
        """Commands joined by && and ||. Only after a test do the others count as a branch."""
        following: list[Node] = []
        operator = ""
        while node.type == "list":
            following.append(node.children[-1])
            operator = node.children[1].type
            node = node.children[0]
        rest = self.block(following[:0:-1], depth)
        rest += tuple(self._convert(following[0], depth + 1, redirects))
        first = self.block([node], depth)
        if node.type != "test_command":
            yield from first + rest
        elif len(following) > 1:  # Its outcome is left open.
            yield Branch(self._position(node), (Arm(rest, first + first), _NO_ARM))
        elif operator == "&&":
            yield Branch(self._position(node), (Arm(rest, first), _NO_ARM))
        else:
            yield Branch(self._position(node), (Arm((), first), Arm(rest)))

    def _if(self, node: Node, depth: int) -> Branch:
        arms = []
        otherwise = _NO_ARM
        for clause in (node, *node.children):
            if clause.type == "else_clause":
                otherwise = Arm(self.block(clause.children, depth))
            elif clause is node or clause.type == "elif_clause":
                children = [
                    child for child in clause.children if not child.type.endswith("_clause")
                ]
                then = [child.type for child in children].index("then")
                condition = self.block(children[:then], depth)
                arms.append(Arm(self.block(children[then:], depth), condition))
        return Branch(self._position(node), (*arms, otherwise))

    def _case(self, node: Node, depth: int) -> Branch:
        arms = []
        for item in node.children:
            if item.type == "case_item":
                values = item.children_by_field_name("value")
                patterns = tuple(word for value in values for word in self._reader.words([value]))
                arms.append(Arm(self.block(item.children, depth), patterns=patterns))
        subject = self._reader.words(node.children_by_field_name("value"))
        return Branch(self._position(node), (*arms, _NO_ARM), subject[0])

    def _line(self, node: Node) -> int:
        return self._first_line + node.start_point[0]

    def _position(self, node: Node) -> tuple[int, int]:
        return self._line(node), node.start_point[1]
