"""How much of a sequence the pool can supply."""

from collections.abc import Sequence

from hpu_attn.pool.keys import KeySpace
from hpu_attn.pool.store import Store


def held_blocks(store: Store, space: KeySpace, hashes: Sequence[str]) -> list[bool]:
    """For each block, whether every stage, head rank and layer has it. One call to the store."""
    return store.holds([space.keys_of_block(hash) for hash in hashes]) if hashes else []


def hit_tokens(held: Sequence[bool], block_size: int, num_tokens: int, first_block: int = 0) -> int:
    """Where the run of held blocks from `first_block` ends. One token is always left to compute."""
    end = next((i for i in range(first_block, len(held)) if not held[i]), len(held))
    return min(max(end, first_block) * block_size, num_tokens - 1)
