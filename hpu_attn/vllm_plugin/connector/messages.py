"""What the scheduler and the workers tell each other in a step."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from hpu_attn.pool.block import Block
from hpu_attn.pool.saves import Save
from hpu_attn.pool.tally import Tally


class LoadOrder(NamedTuple):
    ticket: int  # A request may load again while ranks still report on a load that was cancelled.
    blocks: list[Block]


@dataclass
class Orders(KVConnectorMetadata):
    loads: dict[str, LoadOrder]  # by request
    cancelled: list[int]  # tickets
    saves: list[Save]
    finished: Collection[str]  # requests
    patience: float  # seconds that the step may wait for the store, because nothing else runs

    def loaded_ids(self) -> dict[str, list[tuple[int, ...]]]:
        """By request, and then by block table."""
        return {
            id: [*zip(*(block.ids for block in load.blocks), strict=True)]
            for id, load in self.loads.items()
        }


@dataclass
class Receipt(KVConnectorWorkerMetadata):
    """What has ended since the last step: on one rank or, added up, on all."""

    tally: Tally = field(default_factory=Tally)
    loads: list[tuple[int, int]] = field(default_factory=list)  # a ticket, and the blocks loaded
    steps_saved: int = 0

    def aggregate(self, other: "Receipt") -> "Receipt":
        self.tally.add(other.tally)
        self.loads += other.loads
        self.steps_saved += other.steps_saved
        return self
