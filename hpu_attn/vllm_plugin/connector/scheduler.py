"""The scheduler's half of the connector: it looks requests up, and orders loads and saves.

A request waits for its lookup and then for its load, while the others go on. Only when all ranks
have reported do its blocks enter the prefix cache. So no token is ever computed on a block that
failed to load, by this request or by one that shares its prefix.
"""

import logging
import multiprocessing
import time
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import wait
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from vllm import envs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.pool.address import Address
from hpu_attn.pool.block import Block
from hpu_attn.pool.connection import connect
from hpu_attn.pool.lookup import Answer, Lookups
from hpu_attn.pool.saves import Save
from hpu_attn.pool.store import StoreError
from hpu_attn.pool.tally import Alarm, Tally
from hpu_attn.vllm_plugin.connector.identity import key_spaces, model_name, space_of_tenant
from hpu_attn.vllm_plugin.connector.messages import Loaded, LoadOrder, Orders, Receipt
from hpu_attn.vllm_plugin.connector.sequence import PooledSequence
from hpu_attn.vllm_plugin.translation.tenants import sole_tenant
from hpu_attn.vllm_plugin.versions.pool import end_a_chunk_at, resumed_ids

logger = logging.getLogger(__name__)
_ANSWER_SECONDS = 1.0  # An older answer is asked for again, and stands until the new one comes.
_KEPT_FRESH = 8  # That is done for so many requests at the head of the queue.
_SAVES_REMEMBERED = 65536  # blocks
_SERVERS_PATIENCE = 0.005  # seconds of a step in which nothing runs. A new request waits for it.


@dataclass
class _Load:
    sequence: PooledSequence
    blocks: list[Block]
    loaded: int  # the fewest leading blocks that a rank has reported
    ranks_left: int


class SchedulerHalf:
    """It takes requests once `start` has been called."""

    _lookups: Lookups

    def __init__(
        self, config: Any, address: Address, window: int | None, state_tables: Collection[int]
    ) -> None:
        """`window` is the narrowest from which blocks are freed."""
        self._state_tables = state_tables
        self._window = window
        self._ranks = config.parallel_config.world_size
        self._store = connect(address)
        self._alarm = Alarm(address.name)
        self._loads_allowed = config.kv_transfer_config.is_kv_consumer
        self._saves_allowed = config.kv_transfer_config.is_kv_producer
        for notice in self._store.notices:
            level = logging.WARNING if self._saves_allowed else logging.INFO
            logger.log(level, "KV pool %s: %s.", address.name, notice)
        self._config = config
        self._layerwise = address.layerwise
        self._size = config.cache_config.block_size
        self._shares_blocks = config.cache_config.enable_prefix_caching
        self._looked_ahead = max(config.scheduler_config.max_num_seqs, _KEPT_FRESH)
        self.is_in_caller = not (
            envs.VLLM_ENABLE_V1_MULTIPROCESSING or multiprocessing.parent_process()
        )
        self._patience = address.timeout if self.is_in_caller else _SERVERS_PATIENCE
        self._waits_until = 0.0  # in this step
        self._sequences: dict[str, PooledSequence] = {}
        self._queue: dict[PooledSequence, None] = {}  # those without blocks, oldest first
        self._asking: set[PooledSequence] = set()
        self._tickets = count()
        self._loads: dict[int, _Load] = {}
        self._new_loads: dict[str, LoadOrder] = {}
        self._cancelled: list[int] = []
        self._ended: set[str] = set()  # requests, of which vLLM has yet to hear
        self._hashes_in_flight: set[str] = set()
        self._someone_waits = False
        self._saving_steps = 0
        self._reported_saves = 0  # Each rank reports each of those steps.
        # The step and the stamp of each save, by its block's hash and whether it is of states.
        self._ordered: OrderedDict[tuple[str, bool], tuple[int, int]] = OrderedDict()
        self.tally = Tally()

    def start(self, ranks: list[Loaded]) -> None:
        """Work out the keys, from what the workers have loaded."""
        space, *earlier_spaces = key_spaces(self._config, self._layerwise, ranks)
        self._salted_space = space
        self._unsalted_space = space
        spaces = [space]
        # A server with one API key gives its requests no salt, so it saves them in its own space.
        if tenant := sole_tenant(self._config):
            self._unsalted_space = space_of_tenant(space, tenant)
            spaces.insert(0, self._unsalted_space)
        self._lookups = Lookups(self._store, spaces, earlier_spaces, model_name(self._config))

    @property
    def is_saving(self) -> bool:
        return self._reported_saves < self._saving_steps * self._ranks

    def add(self, request: Request) -> None:
        space = self._salted_space if request.cache_salt else self._unsalted_space
        sequence = PooledSequence(request, space, self._state_tables)
        self._sequences[request.request_id] = sequence
        self._queue[sequence] = None
        if len(self._queue) <= self._looked_ahead:
            self._ask(sequence)

    def begin_step(self, nothing_runs: bool) -> None:
        """Only while nothing runs does a step wait for the store."""
        self._waits_until = time.monotonic() + self._patience if nothing_runs else 0.0
        for sequence in [*self._asking]:
            self._take_answer(sequence)
        for place, sequence in enumerate(islice(self._queue, self._looked_ahead)):
            if sequence.held is None or place < _KEPT_FRESH:
                self._ask(sequence)

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        """None asks vLLM to come back in the next step."""
        sequence = self._sequences[request.request_id]
        self._ask(sequence)
        if sequence.lookup and self._waits_until:
            wait([sequence.lookup], self._waits_until - time.monotonic())
        self._take_answer(sequence)
        if sequence.held is None:
            return None
        first = sequence.cached_blocks = cached_tokens // self._size
        # Prompt logprobs need every token computed. A failed load is not tried twice.
        scores = (request.sampling_params or request.pooling_params).skip_reading_prefix_cache
        if not self._loads_allowed or scores or sequence.load_failed:
            self._have_the_missing_state_computed(sequence)
            return 0
        arriving = self._hashes_in_flight.intersection(sequence.hashes[first : first + 1])
        if self._shares_blocks and arriving:
            self._someone_waits = True  # It will find the other request's copy in the cache.
            return None
        tokens = max(0, sequence.tokens_in_pool(first) - cached_tokens)
        self._have_the_missing_state_computed(sequence)
        # A load that overtook a waiting request could hold the very blocks that it needs.
        return None if tokens and self._someone_waits else tokens

    def allocated(self, request: Request, tables: list[list[int]], loaded_tokens: int) -> None:
        sequence = self._sequences[request.request_id]
        self._leave_the_queue(sequence)
        sequence.tables = tables
        sequence.offered_blocks = 0
        sequence.offered_state = -1
        sequence.answer_expires = 0.0
        sequence.waits_with_a_load = bool(loaded_tokens)
        if loaded_tokens:
            first = sequence.cached_blocks
            ticket = next(self._tickets)
            numbers = range(first, first + ceil_div(loaded_tokens, self._size))
            blocks = [block for block in map(sequence.block, numbers) if max(block.ids) >= 0]
            if self._state_tables:
                blocks.append(sequence.block(numbers[-1], is_state=True))
            self._loads[ticket] = _Load(sequence, blocks, len(blocks), self._ranks)
            self._new_loads[request.request_id] = LoadOrder(ticket, blocks)
            self._hashes_in_flight.update(block.hash for block in blocks)

    def orders(self, output: SchedulerOutput) -> Orders:
        self._follow(output)
        for id in output.preempted_req_ids or ():
            if sequence := self._sequences.get(id):
                self._ask(sequence)
        saves = self._saves(output) if self._saves_allowed else []
        self._saving_steps += bool(saves)
        idle = self._waits_until and not output.num_scheduled_tokens
        loads = self._new_loads
        self._new_loads = {}
        self._someone_waits = False
        cancelled = self._cancelled
        self._cancelled = []
        patience = self._patience if idle else 0.0
        return Orders(loads, cancelled, saves, output.finished_req_ids, patience)

    def receive(self, receipt: Receipt | None) -> tuple[set[str], set[int]]:
        """The requests whose loads have ended, and the ids of the blocks that failed."""
        receipt = receipt or Receipt()
        failed_ids: set[int] = set()
        self.tally.usage = self._lookups.new_usage() or self.tally.usage
        self._record(receipt.tally)
        self._reported_saves += receipt.steps_saved
        for ticket, loaded in receipt.loads:
            if load := self._loads.get(ticket):
                load.loaded = min(load.loaded, loaded)
                load.ranks_left -= 1
                if not load.ranks_left:
                    failed_ids.update(self._complete(ticket))
        ended = self._ended
        self._ended = set()
        return ended, failed_ids

    def give_up_loads(self) -> list[tuple[Request, bool]]:
        """Each request that waits with a load, and whether vLLM has heard of that load's end."""
        waiting = [sequence for sequence in self._sequences.values() if sequence.waits_with_a_load]
        for sequence in waiting:
            self._cancel(sequence)
            sequence.load_failed = True
            sequence.waits_with_a_load = False
        requests = [sequence.request for sequence in waiting]
        return [(request, request.request_id not in self._ended) for request in requests]

    def forget(self, request: Request) -> None:
        sequence = self._sequences.pop(request.request_id)
        self._leave_the_queue(sequence)
        self._cancel(sequence)

    def close(self) -> None:
        if hasattr(self, "_lookups"):
            self._lookups.close()
        self._store.close()

    def _have_the_missing_state_computed(self, sequence: PooledSequence) -> None:
        """It is then saved, so that the next request with this prefix hits all of it."""
        if sequence.missing_state and self._saves_allowed:
            end_a_chunk_at(sequence.request, sequence.missing_state)

    def _ask(self, sequence: PooledSequence) -> None:
        """Start a lookup if one is due, unless the store already has its share of them."""
        due = not sequence.load_failed and time.monotonic() >= sequence.answer_expires
        if not due or sequence.lookup or len(self._asking) >= 2 * self._looked_ahead:
            return
        sequence.hash_up_to(sequence.request.num_tokens)
        sequence.lookup, sequence.stamp = self._lookups.ask(sequence.hashes)
        sequence.saves_before_lookup = self._reported_saves // self._ranks
        self._asking.add(sequence)
        self.tally.counts["lookups"] += bool(sequence.hashes)

    def _take_answer(self, sequence: PooledSequence) -> None:
        if not (sequence.lookup and sequence.lookup.done()):
            return
        try:
            sequence.held = sequence.lookup.result()
        except StoreError as error:
            sequence.held = Answer([])
            tally = Tally()
            tally.fault(error)
            self._record(tally)
        sequence.lookup = None
        sequence.answer_expires = time.monotonic() + _ANSWER_SECONDS
        sequence.saves_before_answer = sequence.saves_before_lookup
        self._asking.discard(sequence)

    def _leave_the_queue(self, sequence: PooledSequence) -> None:
        self._queue.pop(sequence, None)
        self._asking.discard(sequence)
        sequence.lookup = None

    def _follow(self, output: SchedulerOutput) -> None:
        """Keep the block tables up to date. Those of a request that resumes came to `allocated`."""
        for new in output.scheduled_new_reqs:
            sequence = self._sequences[new.req_id]
            sequence.tables = [list(table) for table in new.block_ids]
            # A streaming session comes again as a new request, with other tokens from here on.
            del sequence.hashes[new.num_computed_tokens // self._size :]
        known = output.scheduled_cached_reqs
        resumed = resumed_ids(output)
        for id, added in zip(known.req_ids, known.new_block_ids, strict=True):
            if added and id not in resumed:
                for table, ids in zip(self._sequences[id].tables, added, strict=True):
                    table += ids

    def _saves(self, output: SchedulerOutput) -> list[Save]:
        """A lookup cannot see the saves that are under way, so those are not ordered again."""
        saves = []
        for id, tokens in output.num_scheduled_tokens.items():
            sequence = self._sequences[id]
            for block in sequence.blocks_to_save(tokens, self._window):
                name = block.hash, block.is_state
                step, stamp = self._ordered.get(name, (-1, 0))
                if step >= sequence.saves_before_answer:  # What follows must stand below it.
                    sequence.stamp = min(sequence.stamp, stamp + block.number)
                else:
                    self._ordered[name] = self._saving_steps, block.stamp
                    saves.append((id, block))
        while len(self._ordered) > _SAVES_REMEMBERED:
            self._ordered.popitem(last=False)
        return saves

    def _complete(self, ticket: int) -> list[int]:
        load = self._end(ticket)
        sequence = load.sequence
        failed = load.blocks[load.loaded :]
        if not self._state_tables:
            self.tally.counts["hit_blocks"] += load.loaded
        elif failed:  # K and V are of no use without the states.
            sequence.missing_state = (load.blocks[-1].number + 1) * self._size
        else:
            self.tally.counts["hit_blocks"] += sum(not block.is_state for block in load.blocks)
        if failed:
            sequence.load_failed = True
            # So what is computed again replaces the entries.
            sequence.held = (sequence.held or Answer([])).before(failed[0].number)
        return [id for block in failed for id in block.ids if id >= 0]

    def _cancel(self, sequence: PooledSequence) -> None:
        """The ranks hear of it before any step can use the blocks again, so it ends at once."""
        tickets = [ticket for ticket, load in self._loads.items() if load.sequence is sequence]
        for ticket in tickets:
            self._end(ticket)
            self._cancelled.append(ticket)

    def _end(self, ticket: int) -> _Load:
        load = self._loads.pop(ticket)
        self._hashes_in_flight.difference_update(block.hash for block in load.blocks)
        self._ended.add(load.sequence.request.request_id)
        return load

    def _record(self, tally: Tally) -> None:
        self._alarm.report(tally.faults)
        self.tally.add(tally)
