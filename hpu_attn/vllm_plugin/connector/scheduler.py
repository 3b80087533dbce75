"""The scheduler's half of the connector: it looks requests up, and orders loads and saves.

To vLLM every load is asynchronous: the request waits until all ranks have reported, and only then
do its blocks enter the prefix cache. So no token is ever computed on a block that failed to load,
by this request or by one that shares its prefix, in this step or in one already in the pipeline.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from hpu_attn.planning.batch import ceil_div
from hpu_attn.pool.address import Address
from hpu_attn.pool.connection import connect
from hpu_attn.pool.keys import block_hashes, first_parent
from hpu_attn.pool.lookup import held_blocks, hit_tokens
from hpu_attn.pool.store import StoreError
from hpu_attn.pool.tally import Alarm, Tally
from hpu_attn.vllm_plugin.connector.identity import key_space
from hpu_attn.vllm_plugin.connector.messages import BlockOrder, Orders
from hpu_attn.vllm_plugin.versions.cache_specs import NULL_BLOCK
from hpu_attn.vllm_plugin.versions.lora import digest_of_adapter

# vLLM asks about a request that waits for memory in every step. An answer stands this long.
_ANSWER_SECONDS = 1.0


@dataclass
class _Sequence:
    request: Request
    hashes: list[str] = field(default_factory=list)  # of its full blocks
    tables: list[list[int]] = field(default_factory=list)  # vLLM's ids of all its blocks
    held: list[bool] = field(default_factory=list)  # by the pool, at the last lookup
    answer_expires: float = 0.0
    cached_blocks: int = 0  # in vLLM's own prefix cache, at the last lookup
    offered_blocks: int = 0  # these leading ones are held, or were ordered saved
    load_failed: bool = False

    def order(self, number: int) -> BlockOrder:
        ids = (-1 if table[number] == NULL_BLOCK else table[number] for table in self.tables)
        return BlockOrder(self.hashes[number], number, tuple(ids))


class SchedulerHalf:
    def __init__(self, config: Any, address: Address, window: int | None) -> None:
        """`window` is the narrowest from which blocks are freed."""
        self._window = window
        self._store, self._alarm = connect(address), Alarm(address.name)
        self._space = key_space(config, address.layerwise)
        self._size = self._space.block_size
        self._loads_allowed = config.kv_transfer_config.is_kv_consumer
        self._saves_allowed = config.kv_transfer_config.is_kv_producer
        self._shares_blocks = config.cache_config.enable_prefix_caching
        self._sequences: dict[str, _Sequence] = {}
        self._new_loads: dict[str, list[BlockOrder]] = {}
        self._loads_in_flight: dict[str, list[BlockOrder]] = {}
        self._hashes_in_flight: set[str] = set()
        self._someone_waits = False
        self.tally = Tally()

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        """None asks vLLM to come back in the next step."""
        sequence = self._sequences.setdefault(request.request_id, _Sequence(request))
        self._hash(sequence, request.num_tokens // self._size)
        first = sequence.cached_blocks = cached_tokens // self._size
        # Prompt logprobs need every token computed. A failed load is not tried twice.
        wanted = self._loads_allowed and not (
            request.skip_reading_prefix_cache or sequence.load_failed
        )
        arriving = self._hashes_in_flight.intersection(sequence.hashes[first : first + 1])
        if wanted and self._shares_blocks and arriving:
            self._someone_waits = True  # It will find the other request's copy in the cache.
            return None
        if not sequence.load_failed and time.monotonic() >= sequence.answer_expires:
            self._look_up(sequence)
        hit = hit_tokens(sequence.held, self._size, request.num_tokens, first)
        count = max(0, hit - cached_tokens) if wanted else 0
        # A load that overtook a waiting request could hold the very blocks that it needs.
        return None if count and self._someone_waits else count

    def allocated(self, request: Request, tables: list[list[int]], loaded_tokens: int) -> None:
        sequence = self._sequences[request.request_id]
        sequence.tables, sequence.offered_blocks, sequence.answer_expires = tables, 0, 0.0
        if loaded_tokens:
            first = sequence.cached_blocks
            numbers = range(first, first + ceil_div(loaded_tokens, self._size))
            blocks = [block for block in map(sequence.order, numbers) if max(block.ids) >= 0]
            self._new_loads[request.request_id] = self._loads_in_flight[request.request_id] = blocks
            self._hashes_in_flight.update(block.hash for block in blocks)

    def orders(self, output: SchedulerOutput) -> Orders:
        for new in output.scheduled_new_reqs:
            sequence = self._sequences[new.req_id]
            sequence.tables = [list(table) for table in new.block_ids]
            # A streaming session comes again as a new request, with other tokens from here on.
            del sequence.hashes[new.num_computed_tokens // self._size :]
        known = output.scheduled_cached_reqs
        for id, added in zip(known.req_ids, known.new_block_ids, strict=True):
            if added and id not in known.resumed_req_ids:
                for table, ids in zip(self._sequences[id].tables, added, strict=True):
                    table += ids
        saves = {
            block.hash: block
            for id, count in output.num_scheduled_tokens.items()
            if self._saves_allowed
            for block in self._to_save(self._sequences[id], count)
        }
        loads, self._new_loads, self._someone_waits = self._new_loads, {}, False
        return Orders(self._space, loads, [*saves.values()])

    def receive(self, output: KVConnectorOutput) -> None:
        if receipt := output.kv_connector_worker_meta:
            self._record(receipt.tally)
        for id in output.finished_recving or ():
            blocks = self._loads_in_flight.pop(id)
            self._hashes_in_flight.difference_update(block.hash for block in blocks)
            failed = [x.number for x in blocks if output.invalid_block_ids.intersection(x.ids)]
            self.tally.counts["hit_blocks"] += len(blocks) - len(failed)
            if failed and (sequence := self._sequences.get(id)):
                sequence.load_failed = True
                del sequence.held[failed[0] :]  # So what is computed again replaces the entries.

    def forget(self, request: Request) -> None:
        self._sequences.pop(request.request_id, None)

    def close(self) -> None:
        self._store.close()

    def _look_up(self, sequence: _Sequence) -> None:
        tally = Tally()
        tally.counts["lookups"] += bool(sequence.hashes)
        try:
            sequence.held = held_blocks(self._store, self._space, sequence.hashes)
        except StoreError as error:
            sequence.held = []
            tally.fault(error)
        sequence.answer_expires = time.monotonic() + _ANSWER_SECONDS
        self._record(tally)

    def _to_save(self, sequence: _Sequence, scheduled: int) -> Iterator[BlockOrder]:
        """The blocks that will be full after this step. num_tokens leaves the drafts out."""
        request, held = sequence.request, sequence.held
        full = min(request.num_computed_tokens + scheduled, request.num_tokens) // self._size
        self._hash(sequence, full)
        # An entry holds every layer, so a block that has left a window can no longer be saved.
        seen = request.num_computed_tokens - self._window + 1 if self._window else 0
        for i in range(max(sequence.offered_blocks, seen // self._size), full):
            if i >= len(held) or not held[i]:
                yield sequence.order(i)
        sequence.offered_blocks = max(full, sequence.offered_blocks)

    def _hash(self, sequence: _Sequence, blocks: int) -> None:
        request, hashes = sequence.request, sequence.hashes
        if blocks > len(hashes):
            adapter = digest_of_adapter(request)
            parent = hashes[-1] if hashes else first_parent(request.cache_salt, adapter)
            tokens = request.all_token_ids[len(hashes) * self._size : blocks * self._size]
            hashes += block_hashes(parent, tokens, self._size)

    def _record(self, tally: Tally) -> None:
        self._alarm.report(tally.faults)
        self.tally.add(tally)
