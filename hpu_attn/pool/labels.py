"""What a store keeps beside each key space, so that a person can tell whose entries those are."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

from hpu_attn.config import strict_json
from hpu_attn.config.errors import InputError
from hpu_attn.config.fields import convert
from hpu_attn.pool.keys import KeySpace


@dataclass(frozen=True)
class Label:
    format: Literal[1]
    model: str  # as the last engine to use the key space was given it
    dtype: str
    cache_dtype: str
    block_size: int
    tp_size: int
    stage_layers: tuple[int, ...]
    layerwise: bool
    state_dtypes: tuple[str, ...] = ()  # of a model with recurrent layers
    is_empty: bool = False  # A search has found no entry; see `earlier_spaces.py`.


def label_of(space: KeySpace, model: str, is_empty: bool = False) -> bytes:
    fields = asdict(space) | {"format": 1, "model": model}
    if is_empty:
        fields["is_empty"] = True
    return json.dumps(fields).encode()


def read_label(content: bytes) -> Label | None:
    """None if it is damaged or of a later format. The entries are then listed without a name."""
    try:
        return convert(strict_json.load(content), Label)
    except InputError:
        return None
