"""Reads a bucket file: ours, or vllm-gaudi's with one `(batch, query, blocks)` a line.

Those lines are parsed, never evaluated.
"""

import ast
import math
import re
from collections.abc import Sequence
from itertools import product

from hpu_attn.attention.buckets.listed import Listed
from hpu_attn.attention.buckets.ranges import MOST_BUCKETS, Size, check_count
from hpu_attn.config.errors import InputError
from hpu_attn.config.files import read_at_most, text_of

_MOST_KIB = 1024
_LONGEST_LINE = 32768  # characters, without the comment
# What a line must not hold, and the cause to give. Python would read 1,000 as 1 and 0.
_FAULTS = (
    ("[\0\ufffd]", "the file's encoding is not UTF-8"),
    ("[\"'`\u2018-\u201f]", "it has quotes"),
    (r"[^\w ,.()\[\]+-]", "it has the character {!r}"),
    (r"\w{40,}", "{:.20}... is too long for a number"),
    (r"(?i)\b(?!0[xob])\d[\d_.]*[a-z]\w*", "{} is not a whole number"),
    (r"(?<![\w.])0\d+", "{:.20} has a leading zero, or follows a thousands separator"),
)


def read_bucket_file(path: str) -> list[Size] | Listed:
    try:
        # A comment may be in any encoding; a bad byte elsewhere fails its line.
        text = text_of(read_at_most(path, _MOST_KIB))
        if any(line.lstrip().startswith("{") for line in text.splitlines()):
            return Listed.parse(text.encode())
    except OSError as error:
        raise InputError(
            f"VLLM_BUCKETING_FROM_FILE={path!r} cannot be read: {error.strerror}."
        ) from None
    except InputError as error:
        raise InputError(f"Bucket file {path}: {error}") from None
    buckets: list[Size] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        spec = " ".join(line.partition("#")[0].split())
        if not spec:
            continue
        where = f"Bucket file {path}, line {number}"
        try:
            batch, query, blocks = _axes(spec)
        except InputError as error:
            raise InputError(
                f"{where}: cannot use {spec[:60]!r}: {error}. "
                "Each of the three is a whole number, a list of them, or a range(...)."
            ) from None
        # A range may be too long for len().
        count = math.prod(len(axis[: MOST_BUCKETS + 1]) for axis in (batch, query, blocks))
        check_count(len(buckets) + count, f"{where}: the file expands to")
        buckets += map(Size._make, product(batch, query, blocks))
    if not buckets:
        raise InputError(f"Bucket file {path} holds no bucket.")
    return buckets


def _axes(spec: str) -> list[Sequence[int]]:
    if len(spec) > _LONGEST_LINE:
        raise InputError(f"it is longer than the limit of {_LONGEST_LINE} characters")
    for pattern, cause in _FAULTS:
        if found := re.search(pattern, spec):
            raise InputError(cause.format(found[0]))
    try:
        tree = ast.parse(spec.lower().rstrip(","), mode="eval").body
        if not isinstance(tree, ast.Tuple) or len(tree.elts) != 3:
            raise InputError("it is not (batch, query, blocks)")
        axes = [_numbers(item) for item in tree.elts]
    except SyntaxError as error:
        raise InputError(f"it is not (batch, query, blocks) ({error.msg:.80})") from None
    except (RecursionError, MemoryError):  # The second is how Python's parser says so.
        raise InputError("it nests too deep") from None
    for name, least, numbers in zip(("batch", "query", "blocks"), (1, 1, 0), axes, strict=True):
        if not numbers:
            raise InputError(f"{name} is empty")
        lowest = min(numbers[0], numbers[-1]) if isinstance(numbers, range) else min(numbers)
        if lowest < least:
            raise InputError(f"{name} is {lowest}, below {least}")
    return axes


def _numbers(node: ast.expr) -> Sequence[int]:
    match node:
        case ast.List(items):
            return [_number(item) for item in items]
        case ast.Call(ast.Name("range"), arguments, []):
            bounds = [_number(argument) for argument in arguments]
            if not 1 <= len(bounds) <= 3 or bounds[2:] == [0]:
                raise InputError("a range takes one to three numbers, and no step of 0")
            return range(*bounds)
    return [_number(node)]


def _number(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)) if not isinstance(value, bool):
            return value
        case ast.UnaryOp(ast.UAdd() | ast.USub() as sign, ast.Constant() as unsigned):
            return -_number(unsigned) if isinstance(sign, ast.USub) else _number(unsigned)
        case ast.Constant(other) | ast.Name(other):
            raise InputError(f"{other!r} is not a whole number")
    raise InputError("it has arithmetic, a call or a nested list in place of a number")
