"""Follows a shell script from top to bottom, and notes each server that it would start."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe import launchers
from hpu_attn.tools.doctor.recipe.contents import READS_ANOTHER_FILE, UNKNOWN, Recipe, Server
from hpu_attn.tools.doctor.recipe.launchers import Container, mentions_server
from hpu_attn.tools.doctor.recipe.shell.branches import Turns, possible_arms
from hpu_attn.tools.doctor.recipe.shell.parser import MOST_NESTING, TOO_NESTED, parse
from hpu_attn.tools.doctor.recipe.shell.scope import Scope
from hpu_attn.tools.doctor.recipe.shell.syntax import (
    NAME,
    Array,
    Block,
    Branch,
    Command,
    Computed,
    ForLoop,
    Function,
    Statement,
    Text,
    Word,
)

_MOST_READINGS = 16
_ASSIGNMENT = re.compile(rf"(?P<name>{NAME})(?P<item>\[\w*\])?(?P<appends>\+?)=", re.ASCII)
_DECLARING = ("export", "declare", "typeset", "local", "readonly")
_STRAY_FLAG = re.compile(r"--[a-z]|-(tp|pp|q)$|(VLLM|PT|HPU)_\w+:?$")


class Shell:
    """It keeps variables as a shell does, and runs nothing. `place` names it in the report."""

    def __init__(self, recipe: Recipe, place: str, variables: dict[str, str]) -> None:
        self.recipe = recipe
        self.place = place
        self.scope = Scope(recipe.budget)
        self.scope.update(variables)
        self.num_started = 0
        self._line: int | None = None  # of the current command, if the script is a whole file
        self._depth = 0  # in blocks
        self._num_subshells = 0
        self._functions: dict[str, Function] = {}
        self._called: set[str] = set()
        # For each function that is running, what its local variables held before.
        self._calls: dict[str, dict[str, str | None]] = {}
        self._turns: Turns | None = None  # None within an arm that is not taken

    def read_file(self, text: str) -> list[dict[str, str]]:
        """Returns the variables at the end of each reading."""
        self._line = 1
        endings = self._read(parse(text))
        if not self.num_started:  # Another file may run a command that a variable holds.
            for name, value in endings[0].items():
                if mentions_server(value):
                    Shell(self.recipe, f"{self.place}, {name}", endings[0]).run_script(value)
        return endings

    def run_container(self, container: Container) -> None:
        if container.reads_env_file:
            self.recipe.note(READS_ANOTHER_FILE)
        with self._subshell():
            self.scope.update(container.variables)
            words = container.entrypoint + container.command
            arguments = container.arguments_for_image()
            if arguments is None or launchers.server_arguments(words) is not None:
                self.run_words(words)
            else:
                self.start_server(arguments)

    def run_words(self, words: list[str]) -> None:
        """Take a command whose words are expanded already."""
        if not words or launchers.program_name(words[0]) in launchers.TEXT_PROGRAMS:
            return
        with self._subshell():
            if container := launchers.docker_run(words):
                self._run_docker(container)
                return
            arguments = launchers.server_arguments(words)
            launcher = words[: len(words) - len(arguments or ())]
            for word in launcher:  # env, sudo and ssh all take NAME=value.
                if found := _ASSIGNMENT.match(word):
                    self.scope.set(found["name"], word[found.end() :])
            if inner := launchers.inner_script(launcher if arguments is not None else words):
                script, self.scope.positional = inner
                self.run_script(script)
            elif arguments is not None:
                self.start_server(arguments)
            elif any(map(mentions_server, words)):
                self.recipe.note_unread_server(self._where())
            elif launchers.runs_script_file(words):
                self.recipe.note(f"{self._where()} runs another script, which is not read.")
            elif launchers.has_serve_flags(words) and not re.search("bench|eval", " ".join(words)):
                self.recipe.note(
                    f"{self._where()}: a program that is not plainly vLLM gets flags of vllm "
                    "serve. They are not judged."
                )

    def run_script(self, text: str) -> None:
        """Take a script that stands within another file, or within a command."""
        self.recipe.budget.spend(steps=len(text))
        line = self._line
        place = self.place
        self.place = self._where()
        self._line = None
        try:
            if self._depth:
                self._run_block(parse(text))
            else:
                self._read(parse(text))
        except InputError as error:
            if str(error).startswith("in the script"):
                raise
            raise InputError(f"in the script at {self.place}, {error}") from None
        finally:
            self.place = place
            self._line = line

    def start_server(self, arguments: list[str] | None) -> None:
        self.num_started += 1
        self.recipe.add_server(Server(self._where(), dict(self.scope.variables), arguments))

    def _read(self, script: Block) -> list[dict[str, str]]:
        """Read it once for each arm of the branches whose outcome only running it would tell."""
        at_start = self.scope
        self._turns = turns = Turns()
        endings = []
        for _ in range(_MOST_READINGS):
            self.scope = at_start.copy()
            self._run_block(script)
            self._run_uncalled_functions()
            endings.append(self.scope.variables)
            if turns.end_reading():
                return endings
        self.recipe.note(
            f"{self.place} has more branches than {_MOST_READINGS} readings cover. Each server is "
            "judged, but not with the values of every branch."
        )
        return endings

    def _run_uncalled_functions(self) -> None:
        """A script's argument may name the function to run."""
        for function in list(self._functions.values()):
            if function.name not in self._called:
                with self._subshell():
                    self._call(function, [])

    def _run_block(self, block: Block) -> None:
        self._depth += 1
        if self._depth > MOST_NESTING:
            raise InputError(TOO_NESTED)
        self.recipe.budget.spend(steps=1 + len(block))
        for statement in block:
            self._run(statement)
        self._depth -= 1

    def _run(self, statement: Statement) -> None:
        if isinstance(statement, Command):
            self._run_command(statement)
        elif isinstance(statement, Branch):
            self._run_branch(statement)
        elif isinstance(statement, ForLoop):
            for value in self.scope.expand(*statement.values) or [UNKNOWN]:
                self.scope.set(statement.name, value)
                self._run_block(statement.body)
        elif isinstance(statement, Function):
            self._functions[statement.name] = statement
        else:
            with self._subshell():
                self._run_block(statement.body)

    def _run_branch(self, branch: Branch) -> None:
        """The servers of all arms are judged, but only one arm's variables last."""
        for arm in branch.arms:
            self._run_block(arm.condition)
        possible = possible_arms(branch, self.scope)
        turns = self._turns
        taken = possible[0]
        if turns and len(possible) > 1:
            taken = turns.choose((self.place, branch.position), possible)
        self._turns = None
        for arm in branch.arms:
            if arm is not taken and arm.body:
                with self._subshell():
                    self._run_block(arm.body)
        self._turns = turns
        self._run_block(taken.body)

    def _run_command(self, command: Command) -> None:
        if self._line is not None:
            self._line = command.line
        for word in command.words:
            for part in word:
                if isinstance(part, Computed) and mentions_server(part.script):
                    with self._subshell():
                        self.run_script(part.script)
        words = list(command.words)
        if words[:1] == [(Text("$", quoted=False),)]:  # a prompt that was copied with the command
            del words[0]
        num_assignments = next((i for i, w in enumerate(words) if not _assigned(w)), len(words))
        assignments = words[:num_assignments]
        words = words[num_assignments:]
        if words and _plain_start(words[0]) in _DECLARING:
            self._declare(_plain_start(words[0]), assignments + words[1:])
            return
        if words and _STRAY_FLAG.match(_plain_start(words[0])):
            raise InputError(
                f"line {command.line} begins with a flag, and so sets nothing. Write NAME=value. "
                "End a line that goes on with a backslash, with no blank or comment after it. "
                "A YAML file's name ends in .yaml."
            )
        expanded = self.scope.expand(*words)
        earlier: dict[str, str | None] = {}
        for assignment in assignments:
            self._assign(assignment, earlier)
        if expanded:
            self._run_program(expanded, command)
            self._restore(earlier)

    def _run_program(self, words: list[str], command: Command) -> None:
        program, *arguments = words
        if program in self._functions and program not in self._calls:
            self._call(self._functions[program], arguments)
        elif program == "eval":
            self.run_script(" ".join(arguments))
        elif program == "unset":
            self._restore(dict.fromkeys(arguments))
        elif program == "shift":
            count = re.fullmatch(r"\d{1,4}", "".join(arguments))
            self.scope.positional = self.scope.positional[int(count[0]) if count else 1 :]
        elif program == "set" and "--" in arguments:
            self.scope.positional = arguments[arguments.index("--") + 1 :]
        elif program == "read":
            self.scope.update({name: UNKNOWN for name in arguments if re.fullmatch(NAME, name)})
        elif program in ("source", "."):
            if not "".join(arguments[:1]).endswith("/activate"):
                self.recipe.note(READS_ANOTHER_FILE)
        elif command.here_document and mentions_server(command.here_document):
            self._run_here_document(words, command)
        elif command.writes_file and program in ("echo", "printf"):
            if mentions_server(" ".join(arguments)):
                self.recipe.note_unread_server(self._where())
        else:
            self.run_words(words)

    def _run_docker(self, container: Container) -> None:
        before = self.num_started
        self.run_container(container)
        if self.num_started == before and container.may_serve():
            self.scope.update(container.variables)
            self.start_server(None)

    def _run_here_document(self, words: list[str], command: Command) -> None:
        text = command.here_document
        if launchers.runs_scripts(words) or text.lstrip().startswith("#!/"):
            with self._subshell():
                self.run_script(re.sub(r"\\([$\\])", r"\1", text))
        else:
            self.recipe.note_unread_server(self._where())

    def _call(self, function: Function, arguments: list[str]) -> None:
        self._called.add(function.name)
        self._calls[function.name] = {}
        positional = self.scope.positional
        self.scope.positional = arguments
        self._run_block(function.body)
        self.scope.positional = positional
        self._restore(self._calls.pop(function.name))

    def _declare(self, keyword: str, words: list[Word]) -> None:
        earlier: dict[str, str | None] = {}
        if keyword == "local" and self._calls:
            earlier = next(reversed(self._calls.values()))
        for word in words:
            if _assigned(word):
                self._assign(word, earlier)
                continue
            for text in self.scope.expand(word):  # such as "NAME=value", or $(cat .env)
                if text == UNKNOWN:
                    self.recipe.note(f"{self._where()}: only running it would tell what it sets.")
                elif text.startswith("="):
                    raise InputError(f"{self._where()} has a blank before `=`. Write NAME=value.")
                elif _ASSIGNMENT.match(text):
                    self._assign((Text(text, quoted=False),), earlier)

    def _assign(self, word: Word, earlier: dict[str, str | None]) -> None:
        """Set a variable, and keep in `earlier` what it held."""
        start = _plain_start(word)
        found = _ASSIGNMENT.match(start)
        assert found
        name = found["name"]
        earlier.setdefault(name, self.scope.variables.get(name))
        value = (Text(start[found.end() :], quoted=False), *word[1:])
        items = self.scope.arrays.get(name, [])
        if isinstance(value[-1], Array):
            kept = items if found["appends"] else []
            self.scope.set_array(name, kept + self.scope.expand(*value[-1].items))
        elif found["item"]:
            self.scope.set_array(name, [*items, self.scope.value(value)])
        else:
            before = self.scope.variables.get(name, "") if found["appends"] else ""
            self.recipe.budget.spend(characters=len(before))
            self.scope.set(name, before + self.scope.value(value))

    def _restore(self, earlier: dict[str, str | None]) -> None:
        for name, value in earlier.items():
            if value is None:
                self.scope.variables.pop(name, None)
            else:
                self.scope.variables[name] = value

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        """What is set within it is forgotten afterwards."""
        outer = self.scope
        self.scope = outer.copy()
        self._num_subshells += 1
        if self._num_subshells > MOST_NESTING:
            raise InputError(TOO_NESTED)
        yield
        self._num_subshells -= 1
        self.scope = outer

    def _where(self) -> str:
        return self.place if self._line is None else f"{self.place}, line {self._line}"


def _plain_start(word: Word) -> str:
    """The word's first text, if it is neither quoted nor a variable."""
    first = word[0]
    return first.text if isinstance(first, Text) and not first.quoted else ""


def _assigned(word: Word) -> bool:
    return bool(_ASSIGNMENT.match(_plain_start(word)))
