"""What the scheduler's half knows of one request."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from vllm.v1.request import Request

from hpu_attn.pool.block import Block
from hpu_attn.pool.keys import KeySpace, block_hashes, first_parent
from hpu_attn.pool.lookup import Held
from hpu_attn.vllm_plugin.versions.cache_specs import NULL_BLOCK
from hpu_attn.vllm_plugin.versions.lora import digest_of_adapter


@dataclass(eq=False)
class PooledSequence:
    request: Request
    space: KeySpace  # in which it saves
    hashes: list[str] = field(default_factory=list)  # of its full blocks
    tables: list[list[int]] = field(default_factory=list)  # vLLM's ids of all its blocks
    held: Held | None = None  # by the pool, at the last lookup that was answered
    lookup: Future[Held] | None = None  # under way
    stamp: int = 0  # of its last lookup, or of the request that saves its prefix
    # How many steps' saves had ended when its last lookup began, and the last that was answered.
    saves_before_lookup: int = 0
    saves_before_answer: int = 0
    answer_expires: float = 0.0
    cached_blocks: int = 0  # in vLLM's own prefix cache, when vLLM last asked
    offered_blocks: int = 0  # these leading ones are held, or were ordered saved
    waits_with_a_load: bool = False  # from the load's order until its first token is scheduled
    load_failed: bool = False

    def hash_up_to(self, tokens: int) -> None:
        request = self.request
        hashes = self.hashes
        size = self.space.block_size
        if tokens // size > len(hashes):
            adapter = digest_of_adapter(request)
            parent = hashes[-1] if hashes else first_parent(request.cache_salt, adapter)
            hashes += block_hashes(parent, request.all_token_ids[len(hashes) * size : tokens], size)

    def block(self, number: int) -> Block:
        """In the key space that holds it, or else in the one to save it in."""
        ids = tuple(-1 if table[number] == NULL_BLOCK else table[number] for table in self.tables)
        space = self._holder(number) or self.space
        return Block(space, self.hashes[number], number, ids, self.stamp - number)

    def blocks_to_save(self, scheduled: int, window: int | None) -> Iterator[Block]:
        """Those that will be full after this step. num_tokens leaves the drafts out."""
        request = self.request
        size = self.space.block_size
        tokens = min(request.num_computed_tokens + scheduled, request.num_tokens)
        self.hash_up_to(tokens)
        # An entry holds every layer, so a block that has left a window can no longer be saved.
        seen = request.num_computed_tokens - window + 1 if window else 0
        for number in range(max(self.offered_blocks, seen // size), tokens // size):
            if not self._holder(number):
                yield self.block(number)
        self.offered_blocks = max(tokens // size, self.offered_blocks)

    def _holder(self, number: int) -> KeySpace | None:
        return self.held[number] if self.held and number < len(self.held) else None
