import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from hpu_attn import CacheLayout, KVCache, PagedAttention
from hpu_attn.attention.cache.moves import in_fixed_sizes
from hpu_attn.attention.planning.placement import BlockRemapping

BLOCKS = 120
NONE = np.zeros(0, int)


def apply(moves, cache):
    for run in in_fixed_sizes(moves, cache.layout.num_blocks):
        cache.move(torch.from_numpy(run))


class NoBlockIsLost(RuleBasedStateMachine):
    """Requests come, grow, share and go. Each block's content is a number that is never reused."""

    @initialize(caching=st.booleans(), threshold=st.sampled_from([0, 32]), bucketed=st.booleans())
    def start(self, caching, threshold, bucketed):
        self.spans = [8, 40, BLOCKS] if bucketed else []
        self.placement = BlockRemapping(BLOCKS, caching, threshold, self.spans)
        self.holes = self.used = 0
        self.cache = KVCache(CacheLayout(BLOCKS, 2, 1, 1, torch.float32))
        self.caching, self.tables, self.content, self.written = caching, [], {}, 0

    def live(self):
        return np.array([block for table in self.tables for block in table], int)

    @rule(
        random=st.randoms(),
        new=st.integers(0, 50),
        hits=st.integers(0, 50),
        ended=st.integers(0, 3),
    )
    def step(self, random, new, hits, ended):
        for _ in range(min(ended, len(self.tables))):
            self.tables.pop(random.randrange(len(self.tables)))
        if not self.caching:
            self.content = {block: self.content[block] for block in self.live()}
        cached = sorted(self.content) if self.caching else []
        self.tables.append(random.sample(cached, min(hits, len(cached))))
        free = sorted(set(range(BLOCKS)) - set(self.live()))
        fresh = random.sample(free, min(new, len(free)))
        random.choice(self.tables).extend(fresh)
        apply(self.placement.arrange(self.live(), np.array(fresh, int)), self.cache)
        for block in fresh:
            self.content[block] = self.written = self.written + 1
            numbers, slot = (
                torch.full((2, 1, 1), float(self.written)),
                self.placement.physical[block] * 2,
            )
            self.cache.write(numbers, -numbers, [slot, slot + 1])

    @invariant()
    def live_and_cached_blocks_keep_their_content(self):
        assert sorted(self.placement.physical) == list(range(BLOCKS))
        places, numbers = self.placement.physical[list(self.content)], list(self.content.values())
        assert self.cache.key.view(-1, 2)[places].tolist() == [[n, n] for n in numbers]
        assert self.cache.value.view(-1, 2)[places].tolist() == [[-n, -n] for n in numbers]

    @invariant()
    def the_span_is_short(self):
        count, span = (
            len(set(self.live())),
            self.placement.physical[self.live()].max(initial=-1) + 1,
        )
        if self.spans:
            assert span <= next(size for size in self.spans if size >= min(1.1 * count + 2, BLOCKS))
        else:
            self.holes, self.used = self.holes + span - count, self.used + count
            assert self.holes <= 0.1 * self.used


TestNoBlockIsLost = NoBlockIsLost.TestCase
TestNoBlockIsLost.settings = settings(max_examples=40, stateful_step_count=25)


def test_a_shared_block_moves_once_and_reads_the_same(kernel, path):
    cache = KVCache(CacheLayout(8, 4, 1, 1, torch.float32))
    cache.write(torch.zeros(32, 1, 1), torch.arange(32.0).view(-1, 1, 1), range(32))
    attention, tables = PagedAttention(cache.layout, 1, kernel=kernel), np.array([[7, 1], [7, 2]])
    placement = BlockRemapping(8, keep_freed=True, threshold=0)
    placement.arrange(np.arange(8), NONE)  # All were once in use, where they lie.
    for compacted in (False, True):
        if compacted:
            apply(placement.arrange(tables.ravel(), NONE), cache)
            assert placement.physical[tables].tolist() == [[0, 1], [0, 2]]
        output = attention.run(
            torch.ones(2, 1, 1), cache, attention.plan(placement.physical[tables], [6, 6])
        )
        assert output.flatten().tolist() == pytest.approx([21.1667, 22.5], abs=1e-4)


def test_nothing_moves_unless_it_reaches_a_smaller_bucket():
    placement = BlockRemapping(64, keep_freed=False, threshold=0, spans=[16, 64])
    placement.arrange(np.arange(64), np.arange(64))
    assert len(placement.arrange(np.arange(47, 64), NONE).sources) == 0
    assert len(placement.arrange(np.arange(48, 64), NONE).sources) == 16


def test_a_cached_block_that_compaction_displaces_is_not_in_the_way_again():
    placement = BlockRemapping(8, keep_freed=True, threshold=0)
    placement.arrange(np.arange(2), np.arange(2))
    moves = placement.arrange(np.array([1]), NONE)
    assert np.array(moves).T.tolist() == [[0, 7], [1, 0]]
    assert len(placement.arrange(np.array([1, 2]), np.array([2])).sources) == 0
    assert placement.physical[:3].tolist() == [7, 0, 1]


def test_a_lone_block_above_a_gap_moves_though_the_holes_are_allowed():
    placement = BlockRemapping(200, keep_freed=False, threshold=32)
    for _ in range(1000):  # This saves up an allowance of 50 holes.
        placement.arrange(np.arange(100), NONE)
    # At first a move would close one hole, and then it closes 20.
    assert len(placement.arrange(np.arange(20, 100), NONE).sources) == 0
    moves = placement.arrange(np.array([*range(20, 80), 99]), NONE)
    assert np.array(moves).T.tolist() == [[99, 0]]


@given(seed=st.integers(0, 999), caching=st.booleans(), bucketed=st.booleans())
def test_extending_does_what_arranging_does(seed, caching, bucketed):
    random, spans = np.random.default_rng(seed), [8, 40, BLOCKS] if bucketed else []
    full, quick = (BlockRemapping(BLOCKS, caching, 8, spans) for _ in range(2))
    live, extended = NONE, 0
    for step in range(40):
        kept = live if step % 8 else live[random.random(len(live)) < 0.5]
        fresh = random.permutation(np.setdiff1d(range(BLOCKS), kept))[: random.integers(6)]
        live = np.concatenate([kept, fresh])
        moves = quick.extend(fresh) if step % 8 else None
        extended += moves is not None
        np.testing.assert_array_equal(
            moves or quick.arrange(live, fresh), full.arrange(live, fresh)
        )
        np.testing.assert_array_equal(quick.physical, full.physical)
    assert extended > 10
