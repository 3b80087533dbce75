import logging
import threading
from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hpu_attn import CacheLayout, KVCache
from hpu_attn.attention.cache.layout import FLOATS, FP8
from hpu_attn.pool.block import Block, Stagings
from hpu_attn.pool.keys import KeySpace
from hpu_attn.pool.loads import Loads
from hpu_attn.pool.saves import Saves
from hpu_attn.pool.staging import Staging
from hpu_attn.pool.tally import QUIET_SECONDS, Alarm, Tally

BLOCKS, SIZE, LAYERS = 40, 2, 3


class Entries(dict):
    def put(self, entries, stamps):
        self.update(entries)
        return 0

    def get(self, keys):
        return [dict.get(self, key) for key in keys]

    def usage(self):
        return None


class Gated(Entries):
    """It answers only once the gate is open."""

    def __init__(self):
        self.gate = threading.Event()

    def put(self, entries, stamps):
        assert self.gate.wait(60)
        return super().put(entries, stamps)

    def get(self, keys):
        assert self.gate.wait(60)
        return super().get(keys)


class Rank:
    def __init__(self, store, staging, space, max_pending):
        self.physical, self._space = [*range(BLOCKS)], space
        self.loads = Loads(store, Stagings(staging), self._locate, 0, 0)
        self.saves = Saves(store, Stagings(staging), self._locate, 0, 0, max_pending)

    def blocks(self, ids):
        return [Block(self._space, f"{i:02x}", i, (id,), 100 - i) for i, id in enumerate(ids)]

    def save(self, ids, tally):
        self.saves.start([("request", block) for block in self.blocks(ids)], tally)
        assert self.saves.collect(tally, 60) == 1

    def load(self, ids, tally):
        self.loads.start(7, self.blocks(ids))
        return self.loads.advance(tally, 60, waits=True)[7]

    def _locate(self, blocks):
        return [self.physical[block.ids[0]] for block in blocks]


def rank(store, seed, dtype=torch.float32, layerwise=False, max_pending=2**30):
    caches = [KVCache(CacheLayout(BLOCKS, SIZE, 2, 4, dtype)) for _ in range(LAYERS)]
    generator = torch.Generator().manual_seed(seed)
    for cache in caches:
        cache.write(
            *torch.randn(2, BLOCKS * SIZE, 2, 4, generator=generator).to(
                torch.float32 if dtype == FP8 else dtype
            ),
            [*range(BLOCKS * SIZE)],
        )
    space = KeySpace("model", "", "", SIZE, 2, 1, (LAYERS,), layerwise)
    staging = Staging(caches)
    staging.warm_up()
    return Rank(store, staging, space, max_pending), caches


def by_place(caches):
    stored = torch.stack([t.float() for cache in caches for t in (cache.key, cache.value)], 1)
    return stored.view(BLOCKS + 1, -1)


@given(
    st.permutations(range(BLOCKS)),
    st.permutations(range(BLOCKS)),
    st.sampled_from([*FLOATS, FP8]),
    st.booleans(),
    st.integers(0, BLOCKS),
)
def test_a_load_fills_the_blocks_before_a_lost_entry_and_no_others(
    sources, targets, dtype, layerwise, lost
):
    store, tally = Entries(), Tally()
    (saver, theirs), (loader, ours) = (rank(store, seed, dtype, layerwise) for seed in range(2))
    saver.save(sources, tally)
    assert len(store) == BLOCKS * (LAYERS if layerwise else 1)
    if lost < BLOCKS:
        del store[[key for key in store if key.endswith(f":{lost:02x}")][-1]]
    expected = by_place(ours)
    expected[targets[:lost]] = by_place(theirs)[sources[:lost]]
    assert loader.load(targets, tally) == lost
    assert torch.equal(by_place(ours), expected)
    assert tally.counts["entry_errors"] == (lost < BLOCKS)


def test_blocks_may_move_and_change_while_their_entries_are_on_the_way():
    store, tally = Gated(), Tally()
    (saver, theirs), (loader, ours) = (rank(store, seed) for seed in range(2))
    saved, expected = by_place(theirs)[:20], by_place(ours)
    saver.saves.start([("request", block) for block in saver.blocks(range(20))], tally)
    assert saver.saves.collect(tally) == 0
    for cache in theirs:
        cache.key.zero_()
    store.gate.set()
    assert saver.saves.collect(tally, 60) == 1
    store.gate.clear()
    loader.loads.start(1, loader.blocks(range(20, 25)))
    loader.loads.start(2, loader.blocks(range(20)))
    assert loader.loads.advance(tally, 60, waits=False) == {}
    loader.loads.cancel(1)
    loader.physical.reverse()
    store.gate.set()
    assert loader.loads.advance(tally, 60, waits=True) == {2: 20}
    expected[loader.physical[:20]] = saved
    assert torch.equal(by_place(ours), expected)


def test_a_store_that_falls_behind_costs_a_requests_tail_and_no_more_memory():
    store, tally = Gated(), Tally()
    saver, _ = rank(store, 0, max_pending=5 * LAYERS * 2 * SIZE * 2 * 4 * 4)
    blocks = saver.blocks(range(12))
    saver.saves.start([("long", block) for block in blocks[:8]], tally)
    store.gate.set()
    assert saver.saves.collect(tally, 60) == 1
    saver.saves.start([("long", blocks[8]), ("other", blocks[11])], tally)
    assert saver.saves.collect(tally, 60) == 1
    assert [key[-2:] for key in store] == ["00", "01", "02", "03", "04", "0b"]
    assert "max_pending" in tally.faults["store"]


class Shapes(TorchDispatchMode):
    """Records the operations that touch a cache."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        shapes = tuple(x.shape for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))
        if ((BLOCKS + 1) * SIZE, 2, 4) in shapes:
            self.seen.add((operation, shapes))
        return operation(*arguments, **options or {})


def test_the_device_meets_no_shape_that_was_not_warmed_up():
    def shapes(work):
        with Shapes() as recorder:
            work()
        return recorder.seen

    def transfer():
        for count in (1, 2, 15, 16, 17, 35):
            transfers.save(range(count), Tally())
            transfers.load(range(count), Tally())

    transfers, caches = rank(Entries(), 0)
    warmed = shapes(Staging(caches).warm_up)
    assert len(warmed) == 4
    assert shapes(transfer) == warmed


def test_a_spell_of_faults_gives_one_warning():
    times = iter([0, 1, 2, QUIET_SECONDS, 2 * QUIET_SECONDS + 1])
    alarm = Alarm("/pool", times.__next__)
    with patch("hpu_attn.pool.tally.logger") as logger:
        for kind in ("store", "store", "entry", "store", "store"):
            alarm.report({kind: "cause"})
    warned = [call.args[0] == logging.WARNING for call in logger.log.call_args_list]
    assert warned == [True, False, True, False, True]
