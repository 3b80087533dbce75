"""The names of entries. Whatever changes here makes every stored entry miss."""

import hashlib
import json
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

_KEY = re.compile(r"hpu_attn:([0-9a-f]{32}):\d+:\d+:(?:\d+|all):[0-9a-f]+")


def space_in(key: str | None) -> str | None:
    """The name of an entry's key space, or None if the key is not an entry's."""
    found = _KEY.fullmatch(key or "")
    return found[1] if found else None


def digest_of(fields: object) -> str:
    """JSON keeps the fields apart, whatever text they hold."""
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def first_parent(salt: str | None, adapter: str | None = None) -> str:
    """What stands before a sequence's first block. `adapter` is the digest of its LoRA adapter."""
    return digest_of({"salt": salt, "adapter": adapter} if adapter else {"salt": salt})


class PlacedImage(NamedTuple):
    start: int  # the position of its first token
    name: str  # a digest of what the vision tower gets


def block_hashes(
    parent: str, tokens: Sequence[int], block_size: int, images: Sequence[PlacedImage] = ()
) -> Iterator[str]:
    """One for each full block, covering all that precedes it.

    The images' positions count from the first of `tokens`. Each enters the block where it starts.
    vLLM's own hashes depend on PYTHONHASHSEED, on its release and on its flags.
    """
    full = len(tokens) // block_size * block_size
    for number, block in enumerate(np.array(tokens[:full], "<i8").reshape(-1, block_size)):
        content = bytes.fromhex(parent) + block.tobytes()
        for image in images:
            if image.start // block_size == number:
                content += struct.pack("<q", image.start % block_size) + bytes.fromhex(image.name)
        parent = hashlib.sha256(content).hexdigest()
        yield parent


def state_hash(block_hash: str) -> str:
    """Names the recurrent states that follow a block's last token."""
    return hashlib.sha256(bytes.fromhex(block_hash) + b"state").hexdigest()


@dataclass(frozen=True)
class KeySpace:
    """All that two engines must agree on to share blocks."""

    model: str  # a digest of the weights and the configuration
    dtype: str
    cache_dtype: str
    block_size: int
    kv_heads: int  # of the whole model
    tp_size: int
    stage_layers: tuple[int, ...]  # how many layers with K and V each pipeline stage has
    layerwise: bool

    @property
    def head_ranks(self) -> int:
        """How many different sets of heads the tensor ranks hold."""
        return min(self.tp_size, self.kv_heads)

    def saves(self, tp_rank: int, block_index: int) -> bool:
        """Ranks that hold the same heads take turns, by the block's index in its sequence."""
        replicas = self.tp_size // self.head_ranks
        return block_index % replicas == tp_rank % replicas

    def keys_of_rank(self, block_hash: str, pp_rank: int, tp_rank: int) -> list[str]:
        """One key, or one for each of the stage's layers in order."""
        head_rank = tp_rank // (self.tp_size // self.head_ranks)
        return self._keys(block_hash, self.stage_layers, pp_rank, head_rank)

    def keys_of_block(self, block_hash: str) -> list[str]:
        return self._keys_of_all_ranks(block_hash, self.stage_layers, self.head_ranks)

    def _keys_of_all_ranks(
        self, block_hash: str, stage_layers: Sequence[int], head_ranks: int
    ) -> list[str]:
        ranks = product(range(len(stage_layers)), range(head_ranks))
        return [key for rank in ranks for key in self._keys(block_hash, stage_layers, *rank)]

    def _keys(
        self, block_hash: str, stage_layers: Sequence[int], pp_rank: int, head_rank: int
    ) -> list[str]:
        if not stage_layers[pp_rank]:
            return []
        first = sum(stage_layers[:pp_rank])
        layers = range(first, first + stage_layers[pp_rank]) if self.layerwise else ["all"]
        return [f"hpu_attn:{self.name}:{pp_rank}:{head_rank}:{i}:{block_hash}" for i in layers]

    @cached_property
    def name(self) -> str:
        return digest_of(asdict(self))[:32]


@dataclass(frozen=True)
class HybridSpace(KeySpace):
    """That of a model with recurrent layers. No two tensor ranks hold the same states."""

    state_layers: tuple[int, ...]  # how many recurrent layers each pipeline stage has
    state_dtypes: tuple[str, ...]  # of the tensors of one layer's state

    def state_keys_of_rank(self, block_hash: str, pp_rank: int, tp_rank: int) -> list[str]:
        """One key, or one for each of the stage's recurrent layers in order."""
        return self._keys(state_hash(block_hash), self.state_layers, pp_rank, tp_rank)

    def state_keys_of_block(self, block_hash: str) -> list[str]:
        return self._keys_of_all_ranks(state_hash(block_hash), self.state_layers, self.tp_size)
