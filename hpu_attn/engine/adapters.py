"""LoRA adapters: those that the host holds, and which of them lie in the device's slots."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_attn.device.graphs.eager import Eager
from hpu_attn.device.graphs.graph_set import Graph, GraphSet
from hpu_attn.device.graphs.static_inputs import StaticInputs
from hpu_attn.engine.requests import Request
from hpu_attn.engine.token_table import TokenTable
from hpu_attn.ops.lora import LowRank


@dataclass
class Adapters:
    """This rank's share of the adapters. Each is known by the digest of its files."""

    slots: int
    on_device: list[LowRank]  # for each linear layer that an adapter may change
    on_host: dict[str, list[LowRank]] = field(default_factory=dict)  # each as `blank` gives it
    mask: Any = None  # [tokens, slots], of the forward pass that is running

    def blank(self) -> list[LowRank]:
        """One adapter on the host, which changes nothing."""
        return [
            LowRank.zeros(1, a.shape[2], a.shape[3], [x.shape[2] for x in b], a.dtype, "cpu")
            for a, b in self.on_device
        ]


class _Write(NamedTuple):
    slot: Any
    adapter: list[LowRank]


class AdapterSlots:
    """The device knows the slot of each row of the token table, so a steady step sends nothing."""

    def __init__(self, adapters: Adapters, table: TokenTable) -> None:
        self._adapters, self._width = adapters, table.width
        self._slots: dict[str, int] = {}  # by digest, the least recently used first
        self._by_row = np.zeros((len(table.by_row), adapters.slots), bool)
        self._on_device = StaticInputs(self._by_row, table.cells.device)
        self._on_device.load(self._by_row)  # A card compiles this copy too.

    def assign(self, requests: Sequence[Request], graphs: GraphSet | Eager) -> None:
        """Give a slot to each adapter of a step's requests. The scheduler sees that they fit."""
        needed = dict.fromkeys(request.adapter for request in requests if request.adapter)
        assert len(needed) <= self._adapters.slots
        slots = self._slots
        for digest in [digest for digest in needed if digest in slots]:
            slots[digest] = slots.pop(digest)
        for digest in [digest for digest in needed if digest not in slots]:
            is_full = len(slots) == self._adapters.slots
            slots[digest] = slots.pop(next(iter(slots))) if is_full else len(slots)
            write = _Write(np.array([slots[digest]]), self._adapters.on_host[digest])
            # A capture at this step must leave the other slots alone, so it runs on this write.
            graphs.run(self.graph()._replace(idle_inputs=partial(_Write._make, write)), write)
        by_row = self._by_row.copy()
        by_row[[request.row for request in requests]] = False
        for request in requests:
            if request.adapter:
                by_row[request.row, slots[request.adapter]] = True
        if not np.array_equal(by_row, self._by_row):
            self._by_row = by_row
            self._on_device.load(by_row)

    def begin_pass(self, cells: Tensor) -> None:
        """Tell the layers the slots of the tokens in these cells of the table. Padding has none."""
        rows = torch.floor_divide(cells, self._width)
        self._adapters.mask = self._on_device.tensors.index_select(0, rows)

    def end_pass(self) -> None:
        """Without this a graph would have to give the mask back."""
        self._adapters.mask = None

    def graph(self) -> Graph:
        """The write of one adapter. Its idle inputs blank a slot, so they suit warm-up only."""

        def program(write: _Write) -> None:
            for stored, new in zip(self._adapters.on_device, write.adapter, strict=True):
                stored.write(write.slot, new)

        def idle_inputs() -> _Write:
            return _Write(np.zeros(1, np.int64), self._adapters.blank())

        return Graph("write of a LoRA adapter", program, idle_inputs)
