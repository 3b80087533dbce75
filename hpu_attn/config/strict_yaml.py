"""Reads YAML within limits, and without the habits of YAML 1.1 that change a number."""

import re
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import Any

import yaml

from hpu_attn.config.errors import InputError
from hpu_attn.config.files import TOO_DEEP, check_tree

_MOST_VALUES = 10_000  # with each alias counted in full
_LONGEST_INT = 100  # characters


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        check_tree(node, _children, _MOST_VALUES)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except InputError:
            raise
        # PyYAML lets these out for a date that does not exist, or a tag that does not fit.
        except (ValueError, LookupError, AttributeError):
            kind = node.tag.rpartition(":")[2]
            line = node.start_mark.line + 1
            raise InputError(f"{node.value!r:.60} on line {line} is no valid {kind}.") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """A repeated key is an error instead of a silent override."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                line = key.start_mark.line + 1
                raise InputError(f"{key.value!r:.60} is given again on line {line}.")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _children(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _int(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads 050 as 40, and 1:30 as 90. Here they are 50 and text."""
    text = loader.construct_scalar(node).replace("_", "")
    if len(text) > _LONGEST_INT:
        raise ValueError(text)
    return text if ":" in text else int(text, 0 if re.search("[bx]", text) else 10)


def _float(loader: _Loader, node: yaml.ScalarNode) -> float | str:
    return node.value if ":" in node.value else loader.construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _int)
_Loader.add_constructor("tag:yaml.org,2002:float", _float)
# YAML 1.1 takes 080, 1e3 and +.5 for text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^[-+]?[0-9]+$"), list("-+0"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?$"),
    list("-+.0123456789"),
)


def load(content: bytes) -> Any:
    """The document. An InputError's message continues "File x: ..."."""
    try:
        return yaml.load(content, _Loader)  # Given bytes, PyYAML reads the BOM.
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except yaml.reader.ReaderError as error:
        raise InputError(
            f"its encoding is not UTF-8, or it is not text (see position {error.position}). "
            "Save it as UTF-8."
        ) from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        # PyYAML often blames the line after it, and it looks like any space.
        before, no_break, _ = content.partition("\xa0".encode())
        line = before.count(b"\n") + 1
        hint = f"Line {line} has a no-break space; use plain ones. " if no_break else ""
        raise InputError(f"it is not valid YAML. {hint}PyYAML says: {cause}") from None
