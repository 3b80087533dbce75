"""The shape of a benchmark's step. Nothing here holds a tensor."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from hpu_attn.attention.planning.batch import Ints, ceil_div


class Model(NamedTuple):
    """One layer's attention on one device."""

    name: str
    heads: int
    kv_heads: int
    head_size: int
    kv_lora_rank: int | None = None
    window: int | None = None  # where every layer has one
    model_type: str | None = None

    @property
    def numbers_per_token(self) -> int:
        return self.kv_heads * self.head_size * (1 if self.kv_lora_rank else 2)

    @property
    def head_counts(self) -> str:
        return f"{self.heads}/{self.kv_heads}"


MODELS = {
    model.name: model
    for model in (
        Model("llama3-8b", 32, 8, 128),
        Model("llama3-70b-tp8", 8, 1, 128),
        Model("smollm2-135m", 9, 3, 64),
    )
}
DTYPES = ("float32", "bfloat16")
BLOCK_SIZE = 128
_ITEM_SIZES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}


def model_of(model: str | Model) -> Model:
    return MODELS[model] if isinstance(model, str) else model


@dataclass(frozen=True)
class Case:
    model: str | Model = "llama3-8b"
    dtype: str = "bfloat16"  # the cache's. That of "fp8" meets queries in bfloat16.
    batch: int = 16
    context: int = 1024
    fragmentation: float = 1.0  # the span, over the distinct blocks in use
    shared: float = 0.0  # the share of each context that is a common prefix
    queries: int = 1
    block_size: int = BLOCK_SIZE

    def described(self, *omitted: str) -> dict[str, Any]:
        """As it runs: the span and the prefix are whole blocks."""
        layer = self.layer
        facts = asdict(self) | {
            "model": layer.name,
            "fragmentation": round(self.span / self.distinct_blocks, 2),
            "shared": round(self.shared_blocks * self.block_size / self.context, 2),
            "heads": layer.head_counts,
            "head_size": layer.head_size,
        }
        facts |= {"window": layer.window} if layer.window else {}
        return {key: value for key, value in facts.items() if key not in omitted}

    def sizes(self, *omitted: str) -> dict[str, Any]:
        """`described`, for a decode on a compact cache without a prefix."""
        return self.described("fragmentation", "shared", "queries", *omitted)

    @property
    def layer(self) -> Model:
        return model_of(self.model)

    @property
    def blocks_each(self) -> int:
        return ceil_div(self.context, self.block_size)

    @property
    def shared_blocks(self) -> int:
        return round(self.context // self.block_size * self.shared)

    @property
    def distinct_blocks(self) -> int:
        return self.shared_blocks + self.batch * (self.blocks_each - self.shared_blocks)

    @property
    def span(self) -> int:
        return int(self.distinct_blocks * self.fragmentation + 1e-6)

    @property
    def item_size(self) -> int:
        return _ITEM_SIZES[self.dtype]

    @property
    def token_bytes(self) -> int:
        """Of K and V."""
        return self.layer.numbers_per_token * self.item_size

    @property
    def kv_bytes(self) -> int:
        """Of K and V, once for each sequence."""
        return self.batch * self.context * self.token_bytes

    def tables(self) -> Ints:
        """Blocks in random order, the last of the span among them."""
        shared = self.shared_blocks
        last = self.span - 1
        random = np.random.default_rng(0)
        others = random.permutation(last)[: self.distinct_blocks - 1]
        ids = random.permutation(np.append(others, last))
        own = ids[shared:].reshape(self.batch, self.blocks_each - shared)
        return np.hstack([np.tile(ids[:shared], (self.batch, 1)), own])
