"""Loads YAML and JSON. The loaders' messages quote the file, and a recipe may hold a secret."""

import re

from hpu_attn.config import strict_json, strict_yaml
from hpu_attn.config.errors import InputError

_TEMPLATE = re.compile(r"\{\{-?\s*(\.|include|if|range|with|toYaml|\$)")
# They say how Compose merges several files, and the value after them stands as it is.
_COMPOSE_TAG = re.compile(r"(?<=[:-] )!(reset|override)(?=\s|$)")


def json_documents(text: str) -> list[object]:
    try:
        return [strict_json.load(text.encode())]
    except InputError as error:
        raise InputError(re.sub(r", near .*", ".", str(error), flags=re.DOTALL)) from None


def yaml_documents(text: str) -> list[object]:
    documents = []
    lines_before = 0
    for part in re.split(r"(?m)^---(?!\S)", _COMPOSE_TAG.sub("", text)):
        try:
            documents.append(strict_yaml.load(part.encode()))
        except InputError as error:
            raise InputError(_yaml_fault(str(error), part, lines_before)) from None
        lines_before += part.count("\n")
    return documents


def _yaml_fault(message: str, text: str, lines_before: int) -> str:
    if _TEMPLATE.search(text):
        return "it is a template. Give the output of `helm template`."
    lines = re.findall(r"\b(?:at|on) line (\d+)", message)
    if not lines:
        return message
    line = lines_before + int(lines[-1])
    if "is given again" in message:
        return f"the key on line {line} is given twice."
    if "constructor for the tag" in message:
        return f"line {line} has a tag that is not known. Put a plain value in its place."
    return (
        f"it is not valid YAML, at or before line {line}. Look for a tab, a "
        "wrong indent or an open quote."
    )
