import logging
from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hpu_attn import CacheLayout, KVCache
from hpu_attn.cache.layout import FLOATS, FP8
from hpu_attn.pool.keys import KeySpace
from hpu_attn.pool.staging import Staging
from hpu_attn.pool.tally import QUIET_SECONDS, Alarm, Tally
from hpu_attn.pool.transfers import Block, Transfers

BLOCKS, SIZE, LAYERS = 40, 2, 3


class Entries(dict):
    put = dict.update

    def get(self, keys):
        return [dict.get(self, key) for key in keys]


def rank(store, seed, dtype=torch.float32, layerwise=False):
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
    return Transfers(store, staging, space, 0, 0), caches


def by_place(caches):
    stored = torch.stack([t.float() for cache in caches for t in (cache.key, cache.value)], 1)
    return stored.view(BLOCKS + 1, -1)


def blocks_at(places):
    return [Block(f"{i:02x}", i, place) for i, place in enumerate(places)]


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
    saver.save(blocks_at(sources), tally)
    assert len(store) == BLOCKS * (LAYERS if layerwise else 1)
    if lost < BLOCKS:
        del store[[key for key in store if key.endswith(f":{lost:02x}")][-1]]
    expected = by_place(ours)
    expected[targets[:lost]] = by_place(theirs)[sources[:lost]]
    assert loader.load(blocks_at(targets), tally) == lost
    assert torch.equal(by_place(ours), expected)
    assert tally.counts["entry_errors"] == (lost < BLOCKS)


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
            transfers.save(blocks_at(range(count)), Tally())
            transfers.load(blocks_at(range(count)), Tally())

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
