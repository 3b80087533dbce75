"""Opens the files in which users keep a recipe, and gives each to the reader of its format."""

import re
from collections.abc import Iterable

from hpu_attn.config.errors import InputError
from hpu_attn.config.files import read_at_most, text_of
from hpu_attn.tools.doctor.recipe.contents import Recipe, Server
from hpu_attn.tools.doctor.recipe.dockerfile import read_dockerfile
from hpu_attn.tools.doctor.recipe.documents import json_documents, yaml_documents
from hpu_attn.tools.doctor.recipe.env_file import is_env_file, read_env_file
from hpu_attn.tools.doctor.recipe.manifest import read_manifest
from hpu_attn.tools.doctor.recipe.script import Shell
from hpu_attn.tools.doctor.recipe.systemd import read_unit

_MOST_KIB = 128
_ENVIRON = re.compile(r"\w\w+=[^\0]*\0")  # /proc/PID/environ, or the output of `env -0`
_DOCKERFILE_NAME = re.compile(r"(docker|container)file(?![^/]*\.sh$)[^/]*$")
_DOCKERFILE_START = re.compile(r"(FROM|ARG|ENV|ENTRYPOINT|CMD)\s|from \S+( as \S+)?$")
_YAML_START = re.compile(r"---|(apiVersion|kind|services|version|name|model):(\s|$)")
_JSON_START = re.compile(r'\[?\s*\{\s*"[^"]*"\s*:')


def read_recipe(paths: Iterable[str]) -> Recipe:
    """A later file sees the variables of those before it. The recipe has at least one server."""
    recipe = Recipe()
    path = ""
    for path in paths:
        try:
            _read(path, recipe)
        except OSError as error:
            raise InputError(f"Recipe {path} cannot be read: {error.strerror}.") from None
        except InputError as error:
            raise InputError(f"Recipe {path}: {error}") from None
    if not recipe.servers:
        recipe.servers.append(Server(path, recipe.variables, None))
    if recipe.config_arguments is not None:
        for server in recipe.servers:
            server.config_arguments = recipe.config_arguments
    return recipe


def _read(path: str, recipe: Recipe) -> None:
    text = re.sub(r"\r\n?", "\n", text_of(read_at_most(path, _MOST_KIB)))
    text = text.replace("\xa0", " ")  # Recipes are often copied from a web page.
    recipe.budget.allow_for(text)
    num_earlier_servers = len(recipe.servers)
    earlier = dict(recipe.variables)
    _read_text(path, text, recipe)
    if len(recipe.servers) == num_earlier_servers:  # Its variables are for the earlier servers.
        changed = {
            name: value for name, value in recipe.variables.items() if earlier.get(name) != value
        }
        for server in recipe.servers:
            server.variables |= changed
    if not recipe.variables and not recipe.servers and recipe.config_arguments is None:
        cause = "it sets no variable and starts no server."
        raise InputError(" ".join([cause, *recipe.notes, "A YAML file's name ends in .yaml."]))


def _read_text(path: str, text: str, recipe: Recipe) -> None:
    name = path.lower()
    lines = (line.strip() for line in text.split("\n"))
    first_line = next((line for line in lines if line and not line.startswith("#")), "")
    if _ENVIRON.match(text):
        for item in filter(None, text.split("\0")):
            variable, _, value = item.partition("=")
            recipe.variables[variable] = value
    elif "\0" in text:
        raise InputError("its encoding is not UTF-8, or it is not text. Save it as UTF-8.")
    elif name.endswith((".md", ".py", ".ipynb")) or first_line.startswith("```"):
        raise InputError("Markdown and Python are not read. Give a file with only the recipe.")
    elif name.endswith(".json") or _JSON_START.match(text.lstrip()):
        read_manifest(path, json_documents(text), recipe)
    elif name.endswith((".yaml", ".yml")) or _YAML_START.match(first_line):
        read_manifest(path, yaml_documents(text), recipe)
    elif _DOCKERFILE_NAME.search(name) or _DOCKERFILE_START.match(first_line):
        read_dockerfile(path, text, recipe)
    elif first_line in ("[Unit]", "[Service]", "[Install]") or name.endswith(".service"):
        read_unit(path, text, recipe)
    elif is_env_file(text):
        read_env_file(text, recipe)
    else:
        _read_script(path, text, recipe)


def _read_script(path: str, text: str, recipe: Recipe) -> None:
    shell = Shell(recipe, path, recipe.variables)
    endings = shell.read_file(text)
    recipe.variables = endings[0]
    if not shell.num_started and any(variables != endings[0] for variables in endings):
        for variables in endings:
            recipe.add_server(Server(path, dict(variables), None))
