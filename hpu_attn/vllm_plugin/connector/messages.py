"""What the scheduler and the workers tell each other in a step."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from hpu_attn.pool.keys import KeySpace
from hpu_attn.pool.tally import Tally


class BlockOrder(NamedTuple):
    hash: str
    number: int  # its index in its sequence
    ids: tuple[int, ...]  # vLLM's, one for each block table; -1 where it has left the window


@dataclass
class Orders(KVConnectorMetadata):
    space: KeySpace  # Only the scheduler reads the model's files to work it out.
    loads: dict[str, list[BlockOrder]]  # by request
    saves: list[BlockOrder]

    def loaded_ids(self) -> dict[str, list[tuple[int, ...]]]:
        """By request, and then by block table."""
        return {id: [*zip(*(x.ids for x in own), strict=True)] for id, own in self.loads.items()}


@dataclass
class Receipt(KVConnectorWorkerMetadata):
    tally: Tally

    def aggregate(self, other: "Receipt") -> "Receipt":
        self.tally.add(other.tally)
        return self
