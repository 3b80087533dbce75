"""vllm-gaudi's bucket file: one `(batch, query, blocks)` a line. It is parsed, never evaluated."""

import ast
import codecs
import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from hpu_attn.errors import InputError
from hpu_attn.planning.buckets.ranges import check_count


def read_bucket_file(path: str) -> list[tuple[int, int, int]]:
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(
            f"VLLM_BUCKETING_FROM_FILE={path!r} cannot be read: {error.strerror}."
        ) from None
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A comment may be in any encoding; a bad byte elsewhere fails its line.
    text = content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    buckets: list[tuple[int, int, int]] = []
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not (spec := " ".join(line.partition("#")[0].split())):
            continue
        where = f"Bucket file {path}, line {number}"
        try:
            batch, query, blocks = _axes(spec)
            count = math.prod(map(len, (batch, query, blocks)))
        except OverflowError:
            count = 2**63
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
            cause = error if isinstance(error, InputError) else "it is not (batch, query, blocks)"
            raise InputError(
                f"{where}: cannot use {spec[:60]!r}: {cause}. "
                "Each of the three is a whole number, a list of them, or a range(...)."
            ) from None
        check_count(len(buckets) + count, f"{where}: the file expands to")
        buckets += product(batch, query, blocks)
    if not buckets:
        raise InputError(f"Bucket file {path} holds no bucket.")
    return buckets


def _axes(spec: str) -> list[Sequence[int]]:
    tree = ast.parse(spec.lower().rstrip(","), mode="eval").body
    if not isinstance(tree, ast.Tuple) or len(tree.elts) != 3:
        raise ValueError(spec)
    axes = [_numbers(item) for item in tree.elts]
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
            return range(*map(_number, arguments))
    return [_number(node)]


def _number(node: ast.expr) -> int:
    if type(value := ast.literal_eval(node)) is not int:
        raise InputError(f"{value!r} is not a whole number")
    return value
