"""A worker's half of the connector: it starts what is ordered, and reports what has ended."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from vllm.distributed import get_pp_group, get_tp_group

from hpu_attn.config.errors import InputError
from hpu_attn.engine.caches import Caches
from hpu_attn.engine.drafting.models import PREFIX
from hpu_attn.pool.address import Address
from hpu_attn.pool.block import Block, Stagings
from hpu_attn.pool.connection import connect
from hpu_attn.pool.loads import Loads
from hpu_attn.pool.saves import Saves
from hpu_attn.pool.staging import Staging
from hpu_attn.vllm_plugin.connector.messages import Orders, Receipt
from hpu_attn.vllm_plugin.connector.states import StateStaging
from hpu_attn.vllm_plugin.translation.speculation import has_head

_SHARE_FOR_LOADS = 0.05  # of a step's time, to copy blocks in beyond the first batch
_LONGEST_STEP = 1.0  # seconds. A longer time since the last step was mostly idle.


class WorkerHalf:
    """`receipt` is the current step's."""

    def __init__(self, config: Any, address: Address, caches: Caches) -> None:
        # A draft model computes what it lacks, so servers with and without one share entries.
        names = [
            name for name in caches.by_layer if has_head(config) or not name.startswith(PREFIX)
        ]
        layers = config.model_config.get_num_layers(config.parallel_config) + has_head(config)
        if address.layerwise and len(names) != layers:
            raise InputError(
                f"This stage has {len(names)} caches for {layers} layers, so the KV pool "
                "cannot name them by layer. Remove layerwise from its URL."
            )
        self._store = connect(address)
        self._caches = caches
        table_of = {name: table for table, layers in enumerate(caches.tables) for name in layers}
        with_states = [name for name in names if name in caches.checkpoints.caches]
        with_kv = [name for name in names if name not in with_states]
        self._kv_tables = [table_of[name] for name in with_kv]
        self._state_tables = [table_of[name] for name in with_states]
        stagings = Stagings(
            kv=Staging([caches.by_layer[name] for name in with_kv]) if with_kv else None,
            states=StateStaging(caches) if with_states else None,
        )
        for staging in filter(None, stagings):
            staging.warm_up()
        ranks = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        self._loads = Loads(self._store, stagings, self._locate, *ranks)
        self._saves = Saves(self._store, stagings, self._locate, *ranks, address.max_pending)
        self._last_step = time.monotonic()
        self.receipt = Receipt()

    def before_forward(self, orders: Orders) -> None:
        self.receipt = Receipt()
        now = time.monotonic()
        step_seconds = min(now - self._last_step, _LONGEST_STEP)
        self._last_step = now
        self._saves.forget(orders.finished)
        for ticket in orders.cancelled:
            self._loads.cancel(ticket)
        for load in orders.loads.values():
            self._loads.start(*load)
        if self._loads:
            seconds = orders.patience or _SHARE_FOR_LOADS * step_seconds
            ended = self._loads.advance(self.receipt.tally, seconds, bool(orders.patience))
            self.receipt.loads = [*ended.items()]

    def after_forward(self, orders: Orders) -> None:
        if orders.saves:
            self._saves.start(orders.saves, self.receipt.tally)
        someone_waits = self._loads or self.receipt.loads
        patience = 0 if someone_waits else orders.patience
        self.receipt.steps_saved = self._saves.collect(self.receipt.tally, patience)

    def close(self) -> None:
        self._loads.close()
        self._saves.close()
        self._store.close()

    def _locate(self, blocks: Sequence[Block]) -> list[list[int]]:
        """What a window no longer needs goes to the scratch block, which follows the others."""
        if not blocks:
            return []
        tables = self._state_tables if blocks[0].is_state else self._kv_tables
        ids = np.array([block.ids for block in blocks])[:, tables]
        physical = self._caches.physical
        return np.where(ids < 0, len(physical), physical[ids]).tolist()
