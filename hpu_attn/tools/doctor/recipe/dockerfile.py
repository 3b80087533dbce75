"""Reads a Dockerfile: the variables of its image, and the command that the image starts."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dockerfile_parse import DockerfileParser
from dockerfile_parse.util import WordSplitter

from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe.contents import Recipe
from hpu_attn.tools.doctor.recipe.launchers import Container, mentions_server
from hpu_attn.tools.doctor.recipe.script import Shell
from hpu_attn.tools.doctor.recipe.shell.scope import Scope

_KEYWORDS = (
    *("ADD", "ARG", "CMD", "COPY", "ENTRYPOINT", "ENV", "EXPOSE", "FROM", "HEALTHCHECK", "LABEL"),
    *("MAINTAINER", "ONBUILD", "RUN", "SHELL", "STOPSIGNAL", "USER", "VOLUME", "WORKDIR"),
)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?["']?([A-Za-z_]\w*)""")


class Instruction(NamedTuple):
    line: int
    keyword: str
    value: str
    here_document: str


@dataclass
class Stage:
    scope: Scope  # with the arguments of the build, which do not reach the server
    image: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    sets_command: bool = False
    command_line: int | None = None  # of its last CMD or ENTRYPOINT
    scripts: list[Instruction] = field(default_factory=list)  # the here-documents with a server


def read_dockerfile(path: str, text: str, recipe: Recipe) -> None:
    preamble = Stage(Scope(recipe.budget))
    stages = [preamble]
    by_name: dict[str, Stage] = {}
    for instruction in _instructions(text):
        if instruction.keyword == "FROM":
            words = preamble.scope.interpolate(instruction.value).lower().split()
            image, *naming = [word for word in words if not word.startswith("--")] or [""]
            stages.append(_stage_from(by_name.get(image) or Stage(Scope(recipe.budget), image)))
            by_name["".join(naming[1:])] = stages[-1]
            continue
        _apply(instruction, stages[-1], preamble)
        if instruction.keyword == "RUN" and mentions_server(instruction.value):
            recipe.note_unread_server(f"{path}, line {instruction.line}")
    for stage in stages:  # Any of them may be the target of a build.
        if stage.command_line or stage is stages[-1]:
            _start(stage, path, recipe)
    recipe.variables |= stages[-1].variables


def _instructions(text: str) -> Iterator[Instruction]:
    lines = text.split("\n")
    end = 0  # of the last here-document. The parser takes its lines for instructions.
    parser = DockerfileParser(fileobj=io.BytesIO(f"{text}\n\n".encode(errors="replace")))
    for found in parser.structure:
        keyword = found["instruction"]
        line = found["startline"] + 1
        if line <= end or keyword == "COMMENT":
            continue
        if keyword not in _KEYWORDS:
            raise InputError(
                f"line {line} is no instruction of a Dockerfile. End a line that goes on with a "
                "backslash."
            )
        start = end = found["endline"] + 1
        if keyword in ("RUN", "COPY", "ADD"):
            for delimiter in _HERE_DOCUMENT.findall(found["value"]):
                while end < len(lines) and lines[end].strip() != delimiter:
                    end += 1
                if end == len(lines):
                    raise InputError(f"a here-document on line {line} is never closed.")
                end += 1
        yield Instruction(line, keyword, found["value"], "\n".join(lines[start : end - 1]))


def _stage_from(base: Stage) -> Stage:
    return replace(
        base,
        scope=base.scope.copy(),
        variables=dict(base.variables),
        sets_command=False,
        command_line=None,
        scripts=list(base.scripts),
    )


def _apply(instruction: Instruction, stage: Stage, preamble: Stage) -> None:
    if instruction.keyword == "ENV":
        variables = _environment(instruction, stage.scope)
        stage.scope.update(variables)
        stage.variables |= variables
    elif instruction.keyword == "ARG":
        for word in _words(instruction):
            name, equals, default = word.partition("=")
            if equals:
                stage.scope.set(name, _expand(default, stage.scope))
            elif name in preamble.scope.variables:
                stage.scope.set(name, preamble.scope.variables[name])
    elif instruction.keyword == "ENTRYPOINT":
        stage.entrypoint = _command(instruction)
        stage.command_line = instruction.line
        if not stage.sets_command:  # It clears the base image's CMD.
            stage.command = []
    elif instruction.keyword == "CMD":
        stage.command = _command(instruction)
        stage.command_line = instruction.line
        stage.sets_command = True
    elif mentions_server(instruction.here_document):
        stage.scripts.append(instruction)


def _environment(instruction: Instruction, scope: Scope) -> dict[str, str]:
    words = _words(instruction)
    if words and "=" not in words[0]:  # ENV NAME value
        value = instruction.value.removeprefix(words[0]).strip()
        return {words[0]: _expand(value, scope)}
    variables = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise InputError(f'line {instruction.line} has a word without `=`. Write NAME="a b".')
        if name.startswith(('"', "'")):
            name, _, value = WordSplitter(word).dequote().partition("=")
            variables[name] = scope.interpolate(value)
        else:
            variables[name] = _expand(value, scope)
    return variables


def _words(instruction: Instruction) -> list[str]:
    splitter = WordSplitter(instruction.value)
    words = list(splitter.split(dequote=False))
    if splitter.quotes:
        raise InputError(f"a quote on line {instruction.line} is never closed.")
    return words


def _expand(value: str, scope: Scope) -> str:
    text = WordSplitter(value).dequote()
    return text if value.startswith("'") else scope.interpolate(text)


def _command(instruction: Instruction) -> list[str]:
    if not re.match(r"""\[\s*["'\]]""", instruction.value):
        return ["sh", "-c", instruction.value]
    try:
        words = json.loads(instruction.value)
    except (ValueError, RecursionError):
        words = None
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise InputError(
            f"the list on line {instruction.line} is not valid JSON, so Docker would not run it. "
            "Put each word in double quotes, with commas between them."
        )
    return words


def _start(stage: Stage, path: str, recipe: Recipe) -> None:
    variables = recipe.variables | stage.variables
    for script in stage.scripts:
        Shell(recipe, f"{path}, line {script.line}", variables).run_script(script.here_document)
    if stage.entrypoint or stage.command:
        place = f"{path}, line {stage.command_line}" if stage.command_line else path
        container = Container(stage.image, entrypoint=stage.entrypoint, command=stage.command)
        Shell(recipe, place, variables).run_container(container)
