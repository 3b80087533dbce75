"""LoRA adapters: those that the host holds, and which of them lie in the device's slots."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.planning.batch import Array
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.device.graphs.static_inputs import StaticInputs
from hpu_attn.engine.context import ContextEntry
from hpu_attn.engine.programs import Graphs
from hpu_attn.engine.requests import Request
from hpu_attn.engine.token_table import TokenTable
from hpu_attn.ops.lora import LowRank


@dataclass
class Adapters:
    """This rank's share of the adapters. Each is known by the digest of its files."""

    slots: int
    on_device: list[LowRank]  # for each linear layer that an adapter may change
    on_host: dict[str, list[LowRank]] = field(default_factory=dict)  # each as `blank` gives it
    # During a pass it holds a mask of [tokens, slots], which marks each token's adapter.
    entry: ContextEntry[Tensor] = field(default_factory=ContextEntry)

    def blank(self) -> list[LowRank]:
        """Give one adapter on the host, which changes nothing."""
        adapter = []
        for stored in self.on_device:
            rank, input_size = stored.a.shape[2:]
            output_sizes = [b.shape[2] for b in stored.b]
            adapter.append(LowRank.zeros(1, rank, input_size, output_sizes, stored.a.dtype, "cpu"))
        return adapter


class _Write(NamedTuple, Generic[Array]):
    slot: Array
    adapter: list[LowRank]


class AdapterSlots:
    """The device knows the slot of each row of the token table, so a steady step sends nothing."""

    def __init__(self, adapters: Adapters, table: TokenTable) -> None:
        self._adapters = adapters
        self._table_width = table.width
        self._slots: dict[str, int] = {}  # by digest, the least recently used first
        self._mask_by_row = np.zeros((len(table.by_row), adapters.slots), bool)
        self._on_device = StaticInputs(self._mask_by_row, table.flat.device)
        self._on_device.load(self._mask_by_row)  # A card compiles this copy too.

    def assign(self, requests: Sequence[Request], graphs: Graphs) -> None:
        """Give a slot to each adapter of a step's requests. The scheduler sees that they fit."""
        needed = dict.fromkeys(request.adapter for request in requests if request.adapter)
        assert len(needed) <= self._adapters.slots
        for digest in needed:
            if digest in self._slots:
                self._slots[digest] = self._slots.pop(digest)  # It is now the most recent.
        for digest in needed:
            if digest not in self._slots:
                self._upload(digest, graphs)

        mask_by_row = self._mask_by_row.copy()
        mask_by_row[[request.row for request in requests]] = False
        for request in requests:
            if request.adapter:
                mask_by_row[request.row, self._slots[request.adapter]] = True
        if not np.array_equal(mask_by_row, self._mask_by_row):
            self._mask_by_row = mask_by_row
            self._on_device.load(mask_by_row)

    def mask(self, table_offsets: Tensor) -> Tensor:
        """Mark the slot of each of these tokens of the token table. Padding has none."""
        rows = torch.floor_divide(table_offsets, self._table_width)
        return self._on_device.tensors.index_select(0, rows)

    def graph(self) -> Graph:
        """Give the write of one adapter. Its idle inputs blank a slot, and suit only warm-up."""

        def program(write: _Write[Tensor]) -> None:
            for stored, new in zip(self._adapters.on_device, write.adapter, strict=True):
                stored.write(write.slot, new)

        def idle_inputs() -> _Write[np.ndarray]:
            return _Write(np.zeros(1, np.int64), self._adapters.blank())

        return Graph("write of a LoRA adapter", program, idle_inputs)

    def _upload(self, digest: str, graphs: Graphs) -> None:
        slot = len(self._slots)
        if slot == self._adapters.slots:
            least_recent = next(iter(self._slots))
            slot = self._slots.pop(least_recent)
        self._slots[digest] = slot
        write = _Write(np.array([slot]), self._adapters.on_host[digest])
        # A capture at this step must leave the other slots alone, so it makes this same write.
        graphs.run(self.graph()._replace(idle_inputs=write._replace), write)
