"""Limits on the size and nesting of a user's file. A message continues "File x: ..."."""

import codecs
import os
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import TypeVar

from hpu_attn.config.errors import InputError

MOST_LEVELS = 16
TOO_DEEP = f"it nests more than {MOST_LEVELS} levels deep."

_Node = TypeVar("_Node")


def read_at_most(path: str | os.PathLike[str], most_kib: int) -> bytes:
    """The file's bytes. A pipe or a device tells no size, so the reading itself stops."""
    with open(os.path.expanduser(path), "rb") as file:
        content = file.read(most_kib * 1024 + 1)
    if len(content) > most_kib * 1024:
        raise InputError(f"it is larger than the limit of {most_kib} KiB.")
    return content


def text_of(content: bytes) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. A byte that is neither becomes U+FFFD."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def check_tree(root: _Node, children: Callable[[_Node], Iterable[_Node]], most_values: int) -> None:
    """Refuse a document that is too deep or too wide. A value counts each time it is reached."""
    level = [root]
    room = most_values
    for _ in range(MOST_LEVELS + 1):
        level = list(islice(chain.from_iterable(map(children, level)), room + 1))
        room -= len(level)
        if room < 0:
            raise InputError(f"it expands to more than {most_values} values.")
    if level:
        raise InputError(TOO_DEEP)
