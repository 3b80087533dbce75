"""What the scheduler's half knows of one request."""

from collections.abc import Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from vllm.v1.request import Request

from hpu_attn.pool.block import Block
from hpu_attn.pool.keys import KeySpace, PlacedImage, block_hashes, first_parent
from hpu_attn.pool.lookup import Answer, hit_tokens
from hpu_attn.vllm_plugin.versions.cache_specs import NULL_BLOCK
from hpu_attn.vllm_plugin.versions.lora import digest_of_adapter


@dataclass(eq=False)
class PooledSequence:
    request: Request
    space: KeySpace  # in which it saves
    state_tables: Collection[int]  # which block tables hold recurrent states
    hashes: list[str] = field(default_factory=list)  # of its full blocks
    tables: list[list[int]] = field(default_factory=list)  # vLLM's ids of all its blocks
    held: Answer | None = None  # by the pool, at the last lookup that was answered
    lookup: Future[Answer] | None = None  # under way
    stamp: int = 0  # of its last lookup, or of the request that saves its prefix
    # How many steps' saves had ended when its last lookup began, and the last that was answered.
    saves_before_lookup: int = 0
    saves_before_answer: int = 0
    answer_expires: float = 0.0
    cached_blocks: int = 0  # in vLLM's own prefix cache, when vLLM last asked
    offered_blocks: int = 0  # these leading ones are held, or were ordered saved
    offered_state: int = -1  # the number of the last block whose state was ordered saved
    missing_state: int = 0  # tokens after which the pool has K and V, but no state that loads
    waits_with_a_load: bool = False  # from the load's order until its first token is scheduled
    load_failed: bool = False

    def hash_up_to(self, tokens: int) -> None:
        request = self.request
        hashes = self.hashes
        size = self.space.block_size
        if tokens // size > len(hashes):
            adapter = digest_of_adapter(request)
            parent = hashes[-1] if hashes else first_parent(request.cache_salt, adapter)
            start = len(hashes) * size
            images = [
                PlacedImage(image.mm_position.offset - start, image.mm_hash)
                for image in request.mm_features
            ]
            hashes += block_hashes(parent, request.all_token_ids[start:tokens], size, images)

    def block(self, number: int, is_state: bool = False) -> Block:
        """In the key space that holds it, or else in the one to save it in."""
        ids = []
        for index, table in enumerate(self.tables):
            is_of_this_kind = (index in self.state_tables) == is_state
            is_there = is_of_this_kind and table[number] != NULL_BLOCK
            ids.append(table[number] if is_there else -1)
        space = self._holder(number) or self.space
        return Block(space, self.hashes[number], number, tuple(ids), self.stamp - number, is_state)

    def tokens_in_pool(self, first_block: int) -> int:
        """Give the length of the longest hit, if the cache has the blocks before `first_block`.

        With recurrent layers, a hit ends at a block whose states are in the pool.
        """
        assert self.held is not None
        size = self.space.block_size
        tokens = hit_tokens(self.held.blocks, size, self.request.num_tokens, first_block)
        if not self.state_tables:
            return tokens
        end_block = tokens // size
        last_state = self.held.last_state(first_block, end_block)
        self.missing_state = end_block * size if last_state < end_block else 0
        return last_state * size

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
        if self.state_tables:
            yield from self._states_to_save(scheduled)

    def _states_to_save(self, scheduled: int) -> Iterator[Block]:
        """After a step, the cache has the states of its two ends where those are ends of blocks.

        The state at its start is new if the local cache gave it, or if the token before it was not
        yet known in the last step, as under asynchronous scheduling.
        """
        start = self.request.num_computed_tokens
        for position in (start, start + scheduled):
            blocks, beyond = divmod(position, self.space.block_size)
            number = blocks - 1
            if beyond or position > self.request.num_tokens or number <= self.offered_state:
                continue
            self.offered_state = number
            is_in_pool = self.held and number in self.held.states
            is_in_cache = all(self.tables[i][number] != NULL_BLOCK for i in self.state_tables)
            if is_in_cache and not is_in_pool:
                yield self.block(number, is_state=True)

    def _holder(self, number: int) -> KeySpace | None:
        blocks = self.held.blocks if self.held else []
        return blocks[number] if number < len(blocks) else None
