"""A worker's half of the connector: it carries out the orders, each within its step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from vllm.distributed import get_pp_group, get_tp_group

from hpu_attn.engine.caches import Caches
from hpu_attn.errors import InputError
from hpu_attn.pool.address import Address
from hpu_attn.pool.connection import connect
from hpu_attn.pool.staging import Staging
from hpu_attn.pool.tally import Tally
from hpu_attn.pool.transfers import Block, Transfers
from hpu_attn.vllm_plugin.connector.messages import BlockOrder, Orders


class WorkerHalf:
    """`failed_ids` and `tally` describe the current step."""

    def __init__(self, config: Any, address: Address, caches: Caches) -> None:
        layers = config.model_config.get_num_layers(config.parallel_config)
        if address.layerwise and len(caches.by_layer) != layers:
            raise InputError(
                f"This stage has {len(caches.by_layer)} caches for {layers} layers, so the KV pool "
                "cannot name them by layer. Remove layerwise from its URL."
            )
        self._store, self._caches = connect(address), caches
        self._ranks = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        table_of = {name: group.table for group in caches.groups for name in group.layers}
        self._tables = [table_of[name] for name in caches.by_layer]
        self._staging = Staging([*caches.by_layer.values()])
        self._staging.warm_up()
        self.failed_ids: set[int] = set()
        self.tally = Tally()

    def load(self, orders: Orders) -> None:
        self.failed_ids, self.tally = set(), Tally()
        for blocks in orders.loads.values():
            loaded = self._transfers(orders).load(self._in_caches(blocks), self.tally)
            self.failed_ids.update(id for block in blocks[loaded:] for id in block.ids if id >= 0)

    def save(self, orders: Orders) -> None:
        if orders.saves:
            self._transfers(orders).save(self._in_caches(orders.saves), self.tally)

    def close(self) -> None:
        self._store.close()

    def _transfers(self, orders: Orders) -> Transfers:
        return Transfers(self._store, self._staging, orders.space, *self._ranks)

    def _in_caches(self, blocks: Sequence[BlockOrder]) -> list[Block]:
        """What a window no longer needs goes to the scratch block, which follows the others."""
        physical = np.append(self._caches.physical, len(self._caches.physical))
        return [Block(x.hash, x.number, physical[[*x.ids]][self._tables].tolist()) for x in blocks]
