"""Finds the variables and the server's flags in YAML: Compose, Kubernetes or vLLM's --config."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hpu_attn.config import strict_yaml
from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe.contents import UNKNOWN, Recipe
from hpu_attn.tools.doctor.recipe.script import READS_ANOTHER_FILE, Reader
from hpu_attn.tools.doctor.recipe.shell import commands, expand

_LISTS_OF_VARIABLES = ("environment", "env", "Env")  # The capitals are those of `docker inspect`.
_COMMAND_PARTS = ("entrypoint", "command", "args", "Entrypoint", "Cmd")


def read_manifest(text: str, recipe: Recipe) -> None:
    documents = list(_documents(text))
    mappings = [mapping for document in documents for mapping in _mappings(document)]
    containers = [x for x in mappings if x.keys() & {*_LISTS_OF_VARIABLES, *_COMMAND_PARTS}]
    for mapping in mappings:
        if mapping.get("kind") == "ConfigMap":
            recipe.variables |= _variables(mapping.get("data"), recipe)
    if mappings and not containers and not any("kind" in mapping for mapping in mappings):
        _read_settings(mappings, recipe)
    found = [_container(container, recipe) for container in containers]
    servers = [own for own in found if own.arguments is not None]
    if len(found) > 1 and not servers:
        recipe.note("No container plainly starts a server, so the variables of all are read.")
    for own in servers or found:
        recipe.variables |= own.variables
        if own.arguments is not None:
            recipe.serve(own.arguments)


def _read_settings(mappings: list[dict[Any, Any]], recipe: Recipe) -> None:
    """A scenario of vllm-gaudi's container has variables. vLLM's --config has flags."""
    scenarios = [x for x in mappings if x and all(str(key).isupper() for key in x)]
    if len(scenarios) > 1:
        raise InputError(f"it holds {len(scenarios)} sets of variables. Give a file with one.")
    if scenarios:
        recipe.variables |= _variables(scenarios[0], recipe)
    else:
        recipe.arguments = [*_as_flags(mappings[0]), *(recipe.arguments or [])]


def _documents(text: str) -> Iterator[Any]:
    lines_before = 0
    for part in re.split(r"(?m)^---(?!\S)", text):
        try:
            if part.strip():
                yield strict_yaml.load(("\n" * lines_before + part).encode())
        except InputError as error:
            # A message that names a line also quotes it, and it may hold a secret.
            if not (lines := re.findall(r"\b(?:at|on) line (\d+)", str(error))):
                raise
            raise InputError(
                f"it is not valid YAML, at or before line {lines[-1]}. Look for a tab, a no-break "
                "space, a wrong indent, an open quote or a repeated key."
            ) from None
        lines_before += part.count("\n")


def _mappings(node: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(node, dict):
        yield node
        # A probe or a hook has a command too.
        node = [child for key, child in node.items() if key != "exec"]
    for child in node if isinstance(node, list) else ():
        yield from _mappings(child)


def _container(container: dict[Any, Any], outer: Recipe) -> Recipe:
    recipe = Recipe(dict(outer.variables), notes=outer.notes)
    for key in _LISTS_OF_VARIABLES:
        recipe.variables |= _variables(container.get(key), recipe)
    if "env_file" in container:
        recipe.note(READS_ANOTHER_FILE)
    words: list[str] = []
    for part in (container.get(key) for key in _COMMAND_PARTS):
        if isinstance(part, str):
            quoted = (word for _, line in commands(part) for word in line)
            words += [word for x in quoted for word in expand(x, recipe.variables)]
        elif isinstance(part, list):
            words += [_text(word, recipe) for word in part]
    Reader(recipe).run(words)
    # Without a command, the words are for the image's entry point.
    has_command = container.keys() & {"entrypoint", "Entrypoint"} or (
        "command" in container and "args" in container
    )
    if recipe.arguments is None and not has_command and _are_serve_flags(words):
        recipe.arguments = words
    return recipe


def _are_serve_flags(words: list[str]) -> bool:
    return any(re.match(r"--(model|max.model.len|max.num.seqs|tensor.parallel)", x) for x in words)


def _variables(node: Any, recipe: Recipe) -> dict[str, str]:
    pairs = list(node.items()) if isinstance(node, dict) else []
    for item in node if isinstance(node, list) else ():
        if isinstance(item, dict):
            pairs.append((item.get("name"), item.get("value", UNKNOWN)))
        elif "=" in str(item):
            pairs.append(str(item).partition("=")[::2])
    return {str(name): _text(value, recipe) for name, value in pairs if value is not None}


def _text(value: Any, recipe: Recipe) -> str:
    """With Kubernetes's $(NAME) replaced, and Compose's ${NAME:-default}."""
    if not isinstance(value, str):
        return json.dumps(value, default=str)
    if "\n" in value or " serve " in value:  # A script expands its own.
        return re.sub(r"\$\((\w+)\)", r"${\1}", value).replace("$$", "$")
    value = re.sub(r"\$\((\w+)\)", r"${\1}", value)
    return expand('"{}"'.format(re.sub(r'["\\`]', r"\\\g<0>", value)), recipe.variables)[0]


def _as_flags(config: dict[Any, Any]) -> Iterator[str]:
    """As vLLM reads it: a switch that is false is left out."""
    for key, value in config.items():
        if value is not False and value is not None:
            yield f"--{key}"
            if value is not True:
                yield value if isinstance(value, str) else json.dumps(value, default=str)
