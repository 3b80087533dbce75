"""Finds the servers in YAML or JSON: Compose, Kubernetes, a chart's values or vLLM's --config."""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe.contents import READS_ANOTHER_FILE, UNKNOWN, Recipe
from hpu_attn.tools.doctor.recipe.launchers import (
    Container,
    has_serve_flags,
    mentions_server,
    program_name,
)
from hpu_attn.tools.doctor.recipe.script import Shell
from hpu_attn.tools.doctor.recipe.shell.scope import Scope

# The capitals are those of `docker inspect`.
_VARIABLE_KEYS = ("environment", "env", "envs", "env_vars", "extraEnv", "extraEnvVars", "Env")
_ENTRYPOINT_KEYS = ("entrypoint", "Entrypoint")
_COMMAND_KEYS = ("command", "args", "Cmd")
_SCRIPT_KEYS = ("run", "script", "cmd", "shell")
_FLAGS_KEY = re.compile(r"(?i)(serve|vllm|extra|engine)\w{0,12}[-_]?(args|flags)$")
_MODEL_KEYS = ("model", "model_id", "modelURL", "LLM_MODEL_ID")
# Probes and hooks have commands too, and an annotation may hold a copy of the whole manifest.
_SKIPPED_KEYS = ("exec", "healthcheck", "Healthcheck", "metadata", "status", "Args")
_SERVER_VARIABLE = re.compile(r"(VLLM|PT_HPU|PT_HPUGRAPH|HPU_ATTN)_[A-Z0-9_]+")

Fields = dict[object, object]


class Section(NamedTuple):
    """A mapping within a document."""

    path: tuple[str, ...]
    fields: Fields


@dataclass
class ConfigMap:
    variables: dict[str, str] = field(default_factory=dict)
    scripts: dict[str, str] = field(default_factory=dict)  # by file name; each starts a server


def read_manifest(path: str, documents: list[object], recipe: Recipe) -> None:
    sections = [section for document in documents for section in _sections(document, ())]
    is_kubernetes = any("kind" in section.fields for section in sections)
    if is_kubernetes or any(map(_describes_container, sections)):
        _ManifestReader(path, sections, recipe).read()
    elif sections:
        _read_settings(path, sections, recipe)


def _sections(node: object, path: tuple[str, ...]) -> Iterator[Section]:
    if isinstance(node, list):
        for item in node:
            yield from _sections(item, path)
    elif isinstance(node, dict):
        metadata = node.get("metadata")
        name = metadata.get("name") if isinstance(metadata, dict) else node.get("name")
        if isinstance(name, str):
            path = (*path, name)
        yield Section(path, node)
        for key, child in node.items():
            is_compose_extension = str(key).startswith("x-")  # Services hold what they use of it.
            if key not in (*_SKIPPED_KEYS, *_VARIABLE_KEYS) and not is_compose_extension:
                is_plain = key in ("spec", "template", "containers", "items")
                yield from _sections(child, path if is_plain else (*path, str(key)))


def _describes_container(section: Section) -> bool:
    keys = (*_VARIABLE_KEYS, *_ENTRYPOINT_KEYS, *_COMMAND_KEYS, "envFrom", "env_file")
    if not section.fields.keys().isdisjoint(keys) or _flag_keys(section):
        return True
    return any(mentions_server(_text(section.fields.get(key))) for key in _SCRIPT_KEYS)


def _is_compose(section: Section) -> bool:
    return "services" in section.path[:2]  # The project's name may come first.


def _flag_keys(section: Section) -> list[object]:
    return [key for key in section.fields if _FLAGS_KEY.match(str(key)) and not str(key).isupper()]


def _read_settings(path: str, sections: list[Section], recipe: Recipe) -> None:
    """A scenario of vllm-gaudi's container has variables. vLLM's --config has flags."""
    scenarios = [
        section
        for section in sections
        if section.fields and all(str(key).isupper() for key in section.fields)
    ]
    if len(scenarios) == 1:
        recipe.variables |= _plain_variables(scenarios[0].fields)
    elif scenarios:
        for scenario in scenarios:
            variables = recipe.variables | _plain_variables(scenario.fields)
            Shell(recipe, _place(path, scenario), variables).start_server(None)
    elif "services" not in sections[0].fields:
        documents = [section.fields for section in sections if not section.path]
        recipe.config_arguments = [word for fields in documents for word in _as_flags(fields)]


class _ManifestReader:
    def __init__(self, path: str, sections: list[Section], recipe: Recipe) -> None:
        self._path = path
        self._sections = sections
        self._recipe = recipe
        self._config_maps = {
            "".join(section.path[-1:]): _config_map(section.fields)
            for section in sections
            if section.fields.get("kind") == "ConfigMap"
        }
        self._scripts = {
            name: script
            for config_map in self._config_maps.values()
            for name, script in config_map.scripts.items()
        }
        self._used_scripts: set[str] = set()
        self._without_command: list[tuple[tuple[str, ...], Shell]] = []
        self._inherited: set[tuple[str, ...]] = set()
        # By a section's path: the variables that it gives to those within it, and its model.
        self._variables: dict[tuple[str, ...], dict[str, str]] = {}
        self._models: dict[tuple[str, ...], list[str]] = {}

    def read(self) -> None:
        named = set()
        for section in self._sections:
            named.add(_name_in(section.fields, "configMapRef"))
            for variable in _as_list(section.fields.get("env")):
                named.add(_name_in(variable, "valueFrom", "configMapKeyRef"))
            self._take_model(section)
        for name, config_map in self._config_maps.items():
            if name not in named:  # Its containers may stand in another file.
                self._recipe.variables |= config_map.variables
        for section in self._sections:
            if _describes_container(section):
                self._read_container(section)
            self._note_unread(section)
        for path, shell in self._without_command:
            if path not in self._inherited:
                shell.start_server(None)
        for name, script in self._scripts.items():
            if name not in self._used_scripts:
                shell = Shell(self._recipe, f"{self._path}, {name}", self._recipe.variables)
                shell.run_script(script)

    def _read_container(self, section: Section) -> None:
        fields = section.fields
        image = fields.get("image", fields.get("Image"))
        container = Container(image if isinstance(image, str) else "")
        container.reads_env_file = "env_file" in fields
        container.variables = self._container_variables(section)
        entrypoint = self._commands(section, _ENTRYPOINT_KEYS, container)
        commands = self._commands(section, _COMMAND_KEYS, container)
        if len(commands) > 1:  # Kubernetes calls the entry point `command`.
            entrypoint.append(commands.pop(0))
        container.entrypoint = [word for words in entrypoint for word in words]
        container.command = [word for words in commands for word in words]

        place = _place(self._path, section)
        shell = Shell(self._recipe, place, self._recipe.variables | container.variables)
        for word in container.entrypoint + container.command:
            for name in map(program_name, word.split()):
                if name in self._scripts:
                    self._used_scripts.add(name)
                    shell.run_script(self._scripts[name])
        for key in _SCRIPT_KEYS:
            if mentions_server(script := _text(fields.get(key))):
                shell.run_script(script)
        if flag_keys := _flag_keys(section):
            flags = [word for key in flag_keys for word in _flag_words(fields[key], place)]
            shell.start_server(self._with_model(section, flags))
        shell.run_container(container)
        if not shell.num_started and container.may_serve():
            self._without_command.append((section.path, shell))

    def _container_variables(self, section: Section) -> dict[str, str]:
        variables: dict[str, str] = {}
        for length in range(len(section.path)):
            if section.path[:length] in self._variables:
                variables |= self._variables[section.path[:length]]
                self._inherited.add(section.path[:length])
        for source in _as_list(section.fields.get("envFrom")):
            config_map = self._config_maps.get(_name_in(source, "configMapRef"))
            if config_map:
                variables |= config_map.variables
            else:
                self._recipe.note(READS_ANOTHER_FILE)
        self._recipe.budget.spend(steps=len(variables))
        for key in _VARIABLE_KEYS:
            for name, value in self._assignments(section.fields.get(key)):
                variables[name] = self._substitute(value, section, variables)
        if section.fields.keys().isdisjoint((*_COMMAND_KEYS, "image")):
            self._variables[section.path] = variables
        return variables

    def _assignments(self, node: object) -> Iterator[tuple[str, str]]:
        if isinstance(node, dict):
            yield from _plain_variables(node).items()
        for item in _as_list(node):
            if isinstance(item, dict) and "name" not in item:
                yield from _plain_variables(item).items()
            elif isinstance(item, dict):
                yield str(item["name"]), self._value_of(item)
            elif "=" in str(item):
                name, _, value = str(item).partition("=")
                yield name, value

    def _value_of(self, variable: Fields) -> str:
        if "valueFrom" not in variable:
            return _text(variable.get("value"))
        config_map = self._config_maps.get(_name_in(variable, "valueFrom", "configMapKeyRef"))
        key = _text(_within(variable, "valueFrom", "configMapKeyRef", "key"))
        return config_map.variables.get(key, UNKNOWN) if config_map else UNKNOWN

    def _commands(
        self, section: Section, keys: tuple[str, ...], container: Container
    ) -> list[list[str]]:
        commands = []
        for key in keys:
            node = section.fields.get(key)
            if isinstance(node, str):
                text = self._substitute(node, section, container.variables)
                if _is_compose(section) or text.startswith("-") or key != "command":
                    commands.append(_split(text, _place(self._path, section)))
                elif mentions_server(text):  # Other programs give such a text to a shell.
                    commands.append(["sh", "-c", text])
            elif isinstance(node, list):
                words = map(_text, node)
                commands.append([self._substitute(w, section, container.variables) for w in words])
        return commands

    def _substitute(self, text: str, section: Section, variables: dict[str, str]) -> str:
        """Compose puts in the caller's ${NAME}, and Kubernetes the container's own $(NAME)."""
        budget = self._recipe.budget
        if _is_compose(section):
            caller = Scope(budget, self._recipe.variables)
            return "$".join(map(caller.interpolate, text.split("$$")))

        def replacement(found: re.Match[str]) -> str:
            if found[0] == "$$":
                return "$"
            name = found["name"]
            value = variables.get(name, UNKNOWN if name.isupper() else found[0])
            budget.spend(characters=len(value))
            return value

        return re.sub(r"\$\$|\$\((?P<name>\w+)\)", replacement, text)

    def _take_model(self, section: Section) -> None:
        for key in _MODEL_KEYS:
            model = section.fields.get(key)
            if isinstance(model, str):
                for length in range(len(section.path) + 1):
                    self._models.setdefault(section.path[:length], []).append(model)

    def _with_model(self, section: Section, flags: list[str]) -> list[str]:
        """A list of flags leaves the model to a key nearby."""
        if flags and not flags[0].startswith("-"):
            return flags
        for length in reversed(range(len(section.path) + 1)):
            if models := self._models.get(section.path[:length]):
                return ["--model", models[0], *flags] if len(models) == 1 else flags
        return flags

    def _note_unread(self, section: Section) -> None:
        """Say where a server's command, flags or variables stand under a key that is not known."""
        known = (*_VARIABLE_KEYS, *_ENTRYPOINT_KEYS, *_COMMAND_KEYS, *_SCRIPT_KEYS, *_SKIPPED_KEYS)
        known_here = {*known, *_flag_keys(section)}
        is_data = section.path[-1:] == ("data",)
        for key, value in section.fields.items():
            if key in known_here or isinstance(value, dict):
                continue
            if is_data and (key in self._scripts or not re.search(r"[.-]", str(key))):
                continue
            texts = [item for item in _as_list(value) or [value] if isinstance(item, str)]
            words = " ".join(texts).split()
            has_flags = bool(words) and words[0].startswith("--") and has_serve_flags(words)
            variable = value if key == "name" else key
            if (
                has_flags
                or _SERVER_VARIABLE.fullmatch(str(variable))
                or any(map(_is_command, texts))
            ):
                self._recipe.note(
                    f"{_place(self._path, section)}: {key} seems to be for a server, but its "
                    "meaning there is not known. It is not judged."
                )


def _is_command(text: str) -> bool:
    return mentions_server(text) and " --" in text


def _config_map(fields: Fields) -> ConfigMap:
    config_map = ConfigMap()
    data = fields.get("data")
    for name, text in _plain_variables(data if isinstance(data, dict) else {}).items():
        if mentions_server(text) and not name.endswith((".py", ".yaml", ".yml", ".json", ".md")):
            config_map.scripts[name] = text
        else:
            config_map.variables[name] = text
    return config_map


def _flag_words(node: object, place: str) -> list[str]:
    if isinstance(node, dict):
        return list(_as_flags(node))
    if isinstance(node, str):
        return _split(node, place)
    words = []
    for text in map(_text, _as_list(node)):
        has_its_value = re.match(r"--?[\w.-]+ ", text)
        words += _split(text, place) if has_its_value else [text]
    return words


def _as_flags(config: Fields) -> Iterator[str]:
    """As vLLM reads its --config. The review decides whether a switch has a --no- form."""
    for key, value in config.items():
        name = str(key).lstrip("-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif value is None:
            yield f"--{name}"
        elif value != []:
            yield f"--{name}"
            yield from map(_text, value if isinstance(value, list) else [value])


def _split(text: str, place: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\\n", ""))
    except ValueError:
        raise InputError(f"a quote in the command of {place} is never closed.") from None


def _plain_variables(fields: Fields) -> dict[str, str]:
    return {str(name): _text(value) for name, value in fields.items() if value is not None}


def _text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)


def _as_list(node: object) -> list[object]:
    return node if isinstance(node, list) else []


def _within(node: object, *keys: str) -> object:
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _name_in(node: object, *keys: str) -> str:
    """The name by which a reference calls its ConfigMap. UNKNOWN if there is no reference."""
    return _text(_within(node, *keys, "name")) or UNKNOWN


def _place(path: str, section: Section) -> str:
    return f"{path}, {'/'.join(section.path)}" if section.path else path
