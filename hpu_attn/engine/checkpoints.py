"""Checkpoints: the recurrent states at the end of a block, from which a prefix hit goes on.

The recurrent layers have block tables of their own. No block id is in two tables at once, so the
i-th layer of each keeps its checkpoints in the K and V of the i-th attention layer.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.cache.specs import CacheSpec
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.planning.batch import Array, Ints, ceil_div
from hpu_attn.config.errors import InputError
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.device.uploads import uploaded
from hpu_attn.engine import state_pages
from hpu_attn.engine.groups.base import CacheSetup
from hpu_attn.engine.groups.recurrent import RecurrentLayer, StateSpec, recurrent_layers
from hpu_attn.engine.programs import Graphs
from hpu_attn.engine.requests import Request, ScheduledStep
from hpu_attn.engine.state_pages import WORD_BYTES
from hpu_attn.ops.recurrent.planning import CHUNK_SIZE


class CopyIndex(NamedTuple, Generic[Array]):
    row: Array  # [1]: of the running state
    slots: tuple[Array, ...]  # for each table, [block_size]: those of the checkpoint's block


class _StateTable(NamedTuple):
    number: int  # among a request's block tables
    layers: Sequence[RecurrentLayer]


def holds_state(pages: CacheSpec, state: StateSpec) -> bool:
    """Whether one block of such a cache has room for this state."""
    page_words = pages.block_bytes // 2 // WORD_BYTES
    return state_pages.capacity(page_words) * WORD_BYTES >= state.state_bytes


def block_size_for(pages: CacheSpec, states: Sequence[StateSpec]) -> int:
    """Give the least multiple of this cache's block size at which a block holds each state.

    A block that is longer than a scan's chunk holds whole chunks, which would otherwise shrink.
    """
    block_size = pages.block_size
    while not all(holds_state(replace(pages, block_size=block_size), state) for state in states):
        block_size += pages.block_size
    while block_size > CHUNK_SIZE and block_size % CHUNK_SIZE:
        block_size += pages.block_size
    return block_size


class Checkpoints:
    """Copies between a request's running states and its blocks, just before and after a pass.

    The copies reinterpret tensors as other types, which a compiled graph refuses. So they run
    operator by operator, on static inputs.

    Args:
        to_physical: says where the scheduler's blocks lie at the time.
    """

    def __init__(
        self,
        setup: CacheSetup,
        attention_caches: Sequence[KVCache],
        graphs: Graphs,
        to_physical: Callable[[Ints], Ints],
    ) -> None:
        self._graphs = graphs
        self._to_physical = to_physical
        self._block_size = setup.limits.block_size
        self._scratch_block = setup.limits.num_blocks
        self._scratch_row = setup.num_rows
        self._has_states = bool(recurrent_layers(setup.layers))
        self._tables = _state_tables(setup)
        self._pages = _page_caches(self._tables, attention_caches, setup)
        self._saving = Graph("checkpoint of states", self._save, self._idle, may_capture=False)
        self._restoring = Graph("hit of states", self._restore, self._idle, may_capture=False)
        # The cache in which each recurrent layer has its checkpoints.
        self.caches: Mapping[str, KVCache] = {
            name: self._pages[place]
            for table in self._tables
            for place, name in enumerate(setup.tables[table.number])
        }

    def graphs(self) -> list[Graph]:
        return [self._saving, self._restoring] if self._tables else []

    def check(self) -> None:
        """Try a checkpoint in the scratch block, since a device might round what it only copies.

        Parts of a state are NaN or subnormal when they are taken as the cache's type.
        """
        if not self._tables or self._pages[0].key.is_meta:
            return
        layers = self._tables[0].layers[:1]
        stored = layers[0].cache.recurrent
        index = uploaded(self._idle(), stored.device)
        generator = torch.Generator().manual_seed(0)
        state = torch.randn(1, *stored.shape[1:], generator=generator).to(stored.dtype)
        stored.index_copy_(0, index.row, state.to(stored.device))
        self._save_layers(layers, index.row, index.slots[0])
        stored.index_copy_(0, index.row, torch.zeros_like(state).to(stored.device))
        self._pages[0].move(torch.tensor([self._scratch_block] * 2).to(stored.device))
        self._restore_layers(layers, index.row, index.slots[0])
        if not torch.equal(stored.index_select(0, index.row).cpu(), state):
            raise InputError(
                f"A recurrent state does not return unchanged from a cache of "
                f"{self._pages[0].layout.dtype} on this device. Use --no-enable-prefix-caching."
            )

    def restore(self, scheduled: ScheduledStep) -> None:
        """Give each request that starts from a hit the states at the end of that hit."""
        step = scheduled.step
        if not (self._has_states and step.block_tables):
            return
        starts = step.num_computed_tokens.tolist()
        for request, start in zip(scheduled.requests, starts, strict=True):
            if start == 0 or request.id not in step.block_tables:
                continue
            if start % self._block_size or not self._tables:
                raise RuntimeError(
                    f"Request {request.id} starts after {start} tokens, where no recurrent state "
                    f"is kept. Prefix caching keeps one for each {self._block_size} tokens."
                )
            self._graphs.run(self._restoring, self._index_at(request, start))

    def save(self, scheduled: ScheduledStep) -> None:
        """Keep the states of each request whose tokens have just filled a block."""
        if not self._tables:
            return
        seq_lens = scheduled.step.seq_lens
        for i in (seq_lens % self._block_size == 0).nonzero()[0].tolist():
            self._graphs.run(self._saving, self._index_at(scheduled.requests[i], int(seq_lens[i])))

    def _index_at(self, request: Request, num_tokens: int) -> CopyIndex[np.ndarray]:
        numbers = [table.number for table in self._tables]
        block_ids = request.block_table[numbers, num_tokens // self._block_size - 1]
        return self._index(request.row, self._to_physical(block_ids))

    def _idle(self) -> CopyIndex[np.ndarray]:
        return self._index(self._scratch_row, np.full(len(self._tables), self._scratch_block))

    def _index(self, row: int, blocks: Ints) -> CopyIndex[np.ndarray]:
        slots = blocks[:, None] * self._block_size + np.arange(self._block_size)
        return CopyIndex(np.array([row]), tuple(slots))

    def _save(self, index: CopyIndex[Tensor]) -> None:
        for table, slots in zip(self._tables, index.slots, strict=True):
            self._save_layers(table.layers, index.row, slots)

    def _restore(self, index: CopyIndex[Tensor]) -> None:
        for table, slots in zip(self._tables, index.slots, strict=True):
            self._restore_layers(table.layers, index.row, slots)

    def _save_layers(self, layers: Sequence[RecurrentLayer], row: Tensor, slots: Tensor) -> None:
        """A table's layers are packed together, which takes fewer operators."""
        page_words = _page_words(self._pages[0])
        capacity = state_pages.capacity(page_words)
        states = torch.cat([_read_state(layer, row, capacity) for layer in layers])
        keys, values = state_pages.to_pages(states, page_words)
        for place, cache in enumerate(self._pages[: len(layers)]):
            copy_rows = cache.device.ops.copy_rows
            copy_rows(cache.key, slots, _as_rows_of(cache.key, keys[place]))
            copy_rows(cache.value, slots, _as_rows_of(cache.value, values[place]))

    def _restore_layers(self, layers: Sequence[RecurrentLayer], row: Tensor, slots: Tensor) -> None:
        caches = self._pages[: len(layers)]
        keys = torch.cat([_read_words(cache.key, slots) for cache in caches])
        values = torch.cat([_read_words(cache.value, slots) for cache in caches])
        states = state_pages.from_pages(keys, values)
        for place, layer in enumerate(layers):
            _write_state(layer, row, states[place])


def _state_tables(setup: CacheSetup) -> list[_StateTable]:
    if not setup.has_checkpoints:
        return []
    layers = recurrent_layers(setup.layers)
    return [
        _StateTable(number, [layers[name] for name in names])
        for number, names in enumerate(setup.tables)
        if names and names[0] in layers
    ]


def _page_caches(
    tables: Sequence[_StateTable], of_attention: Sequence[KVCache], setup: CacheSetup
) -> list[KVCache]:
    """A pipeline's stage may have too few attention layers. It then gets further caches."""
    if not tables:
        return []
    caches = list(dict.fromkeys(of_attention))
    states = [layer.state_spec for table in tables for layer in table.layers]
    options = setup.options
    if caches:
        layout = caches[0].layout
    else:
        spec = _least_pages(states, setup.limits.block_size)
        layout = spec.layout(setup.limits.num_blocks, options.device.torch_device)
    while len(caches) < max(len(table.layers) for table in tables):
        caches.append(KVCache(layout, profile=options.profile))
    return caches


def _least_pages(states: Sequence[StateSpec], block_size: int) -> CacheSpec:
    largest = max(states, key=lambda state: state.state_bytes)
    head_size = ceil_div(largest.state_bytes, 2 * WORD_BYTES * block_size)
    spec = CacheSpec(block_size, num_kv_heads=1, head_size=head_size, dtype=torch.float32)
    while not holds_state(spec, largest):
        spec = replace(spec, head_size=spec.head_size + 1)
    return spec


def _page_words(cache: KVCache) -> int:
    return cache.layout.block_elements * cache.layout.dtype.itemsize // WORD_BYTES


def _read_words(stored: Tensor, rows: Tensor) -> Tensor:
    """Give the bits of these rows as int32 [1, words]."""
    return stored.index_select(0, rows).view(1, -1).view(torch.int32)


def _as_rows_of(stored: Tensor, words: Tensor) -> Tensor:
    # The copy begins its own storage, so its view as another type needs no offset.
    return words.clone().view(stored.dtype).view(-1, *stored.shape[1:])


def _read_state(layer: RecurrentLayer, row: Tensor, capacity: int) -> Tensor:
    recurrent = _read_words(layer.cache.recurrent, row)
    conv = _read_words(layer.cache.conv, row)
    return state_pages.padded(torch.cat([recurrent, conv], 1), capacity)


def _write_state(layer: RecurrentLayer, row: Tensor, words: Tensor) -> None:
    start = 0
    for stored in (layer.cache.recurrent, layer.cache.conv):
        stop = start + stored.shape[1:].numel() * stored.itemsize // WORD_BYTES
        stored.index_copy_(0, row, _as_rows_of(stored, words[start:stop]))
        start = stop
