"""Opens the files in which users keep a recipe."""

import re
from collections.abc import Iterable

from hpu_attn.config.errors import InputError
from hpu_attn.config.files import read_at_most, text_of
from hpu_attn.tools.doctor.recipe.contents import Recipe
from hpu_attn.tools.doctor.recipe.manifest import read_manifest
from hpu_attn.tools.doctor.recipe.script import read_script

_MOST_KIB = 128


def read_recipe(paths: Iterable[str]) -> Recipe:
    """A later file sees the variables of those before it, and outranks them."""
    recipe = Recipe()
    for path in paths:
        try:
            _read(path, recipe)
        except OSError as error:
            raise InputError(f"Recipe {path} cannot be read: {error.strerror}.") from None
        except InputError as error:
            raise InputError(f"Recipe {path}: {error}") from None
    return recipe


def _read(path: str, recipe: Recipe) -> None:
    text = re.sub(r"\r\n?", "\n", text_of(read_at_most(path, _MOST_KIB)))
    if re.match(r"\w\w+=[^\0]*\0", text):  # /proc/PID/environ, or the output of `env -0`
        recipe.variables |= dict(item.partition("=")[::2] for item in text.split("\0") if item)
    elif "\0" in text:
        raise InputError("its encoding is not UTF-8, or it is not text. Save it as UTF-8.")
    elif path.lower().endswith((".yaml", ".yml", ".json")):
        read_manifest(text, recipe)
    else:
        read_script(text, recipe)
    if not recipe.variables and recipe.arguments is None:
        raise InputError(
            "it sets no variable and starts no server. A YAML file's name ends in .yaml."
        )
