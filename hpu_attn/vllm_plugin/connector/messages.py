"""What the scheduler and the workers tell each other, at start-up and in each step."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from hpu_attn.config.settings import Precision
from hpu_attn.pool.block import Block
from hpu_attn.pool.saves import Save
from hpu_attn.pool.tally import Tally
from hpu_attn.vllm_plugin.connector.checkpoint import Checkpoint
from hpu_attn.vllm_plugin.versions.wrapping import overrides


class StageLayers(NamedTuple):
    """The layers of a pipeline stage, by what they keep."""

    with_kv: int
    with_states: int
    state_dtypes: tuple[str, ...]  # of the tensors of one layer's state


@overrides(adds=["head_checkpoints"])
@dataclass(frozen=True)
class Loaded(KVConnectorHandshakeMetadata):
    """The part of the key that only a worker knows, once it has started."""

    checkpoint: Checkpoint | None  # from one rank of each host
    foreign_code: frozenset[str]
    precision: Precision
    kv_scales: dict[str, tuple[float, float]]  # by layer, where start-up chose others than 1
    layers: StageLayers
    head_checkpoints: Sequence[Checkpoint] = ()  # that of an EAGLE head, likewise


class LoadOrder(NamedTuple):
    ticket: int  # A request may load again while ranks still report on a load that was cancelled.
    blocks: list[Block]


@overrides(adds=["loaded_ids"])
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


@overrides(adds=["steps_saved"])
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
