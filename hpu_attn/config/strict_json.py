"""Reads JSON within limits. An error's message continues "File x: ..."."""

import json
from collections.abc import Iterable
from typing import Any

from hpu_attn.config.errors import InputError, finite_float
from hpu_attn.config.files import TOO_DEEP, check_tree

_MOST_VALUES = 1_000_000


def load(content: bytes) -> Any:
    try:
        # Given bytes, json reads the BOM, which msgspec does not.
        document = json.loads(content, object_pairs_hook=_object)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"its encoding is not UTF-8 (see byte {error.start}). Save it as UTF-8."
        ) from None
    except InputError:
        raise
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise InputError("it is empty.") from None
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        raise InputError(f"it is not valid JSON: {error}, near {near!r}.") from None
    except ValueError:
        raise InputError("it holds a number with too many digits.") from None
    check_tree(document, _children, _MOST_VALUES)
    return document


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python's json lets a repeated key override the first, and takes NaN and 1e999."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"the key {key!r:.60} is given twice in one object.")
        found[key] = finite_float(key, value) if isinstance(value, float) else value
    return found


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()
